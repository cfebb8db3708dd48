//! What planning finds out about a statement, for its result and for the audit.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use datafusion::logical_expr::Expr;
use parking_lot::Mutex;
use quire_model::CommitId;
use quire_model::memory::Claim;

use crate::running::Share;

#[derive(Default)]
pub struct Notes(Mutex<Noted>);

/// What the caller and the audit learn.
#[derive(Default, Clone)]
pub(crate) struct Told {
    paths: BTreeSet<String>,
    tables: BTreeSet<String>,
    past_commit: Option<CommitId>,
}

#[derive(Default)]
struct Noted {
    told: Told,
    share: Weak<Share>,
    write_memory: Weak<Claim>,
    is_momentary: bool,
    is_personal: bool,
    has_search: bool,
    has_embedding: bool,
    has_subqueries_by_row: bool,
    subqueries: usize,
    has_relation: bool,
    table_calls: Vec<(String, Vec<Expr>)>,
}

impl Notes {
    pub(crate) fn told(&self) -> Told {
        self.0.lock().told.clone()
    }

    pub(crate) fn retell(&self, told: &Told) {
        self.0.lock().told = told.clone();
    }

    /// The memory that it has waited for, while a plan of it still runs.
    pub(crate) fn share(&self) -> Option<Arc<Share>> {
        self.0.lock().share.upgrade()
    }

    pub(crate) fn was_admitted(&self, share: &Arc<Share>) {
        self.0.lock().share = Arc::downgrade(share);
    }

    pub(crate) fn writes_with(&self, memory: &Arc<Claim>) {
        self.0.lock().write_memory = Arc::downgrade(memory);
    }

    pub(crate) fn holds_memory(&self) -> bool {
        let noted = self.0.lock();
        noted.share.strong_count() + noted.write_memory.strong_count() > 0
    }

    pub(crate) fn used(&self, path: &str) {
        self.0.lock().told.paths.insert(path.into());
    }

    pub(crate) fn searches(&self) {
        self.0.lock().has_search = true;
    }

    pub(crate) fn has_search(&self) -> bool {
        self.0.lock().has_search
    }

    /// It calls `vector::embed`.
    pub(crate) fn embeds(&self) {
        self.0.lock().has_embedding = true;
    }

    pub(crate) fn has_embedding(&self) -> bool {
        self.0.lock().has_embedding
    }

    /// It is no use offering its subqueries to DataFusion.
    pub(crate) fn needs_subqueries_by_row(&self) {
        self.0.lock().has_subqueries_by_row = true;
    }

    pub(crate) fn has_subqueries_by_row(&self) -> bool {
        self.0.lock().has_subqueries_by_row
    }

    /// A number that none of its other subqueries has.
    pub(crate) fn next_subquery(&self) -> usize {
        let mut noted = self.0.lock();
        noted.subqueries += 1;
        noted.subqueries
    }

    /// Its `FROM` names a table or a view.
    pub(crate) fn reads_relation(&self) {
        self.0.lock().has_relation = true;
    }

    pub(crate) fn has_relation(&self) -> bool {
        self.0.lock().has_relation
    }

    /// Of a statement that is only described: its `FROM` calls a function, with arguments that may be parameters.
    pub(crate) fn calls_table(&self, function: &str, arguments: &[Expr]) {
        self.0.lock().table_calls.push((function.into(), arguments.into()));
    }

    pub(crate) fn table_calls(&self) -> Vec<(String, Vec<Expr>)> {
        self.0.lock().table_calls.clone()
    }

    /// How it has reached rows, such as `scan` or `key index, scan`; empty if no table was read.
    pub fn access_path(&self) -> String {
        self.0.lock().told.paths.iter().cloned().collect::<Vec<_>>().join(", ")
    }

    pub fn named(&self, table: &str) {
        self.0.lock().told.tables.insert(table.into());
    }

    /// The tables and views that it named, itself or through a view.
    pub fn tables(&self) -> Vec<String> {
        self.0.lock().told.tables.iter().cloned().collect()
    }

    pub(crate) fn read_as_of(&self, commit: CommitId) {
        let past = &mut self.0.lock().told.past_commit;
        *past = Some(commit).max(*past);
    }

    /// The latest commit that it was told to read at.
    pub fn past_commit(&self) -> Option<CommitId> {
        self.0.lock().told.past_commit
    }

    /// It has used something that the next statement may find changed, such as the time.
    pub(crate) fn used_the_moment(&self) {
        self.0.lock().is_momentary = true;
    }

    pub(crate) fn used_the_caller(&self) {
        self.0.lock().is_personal = true;
    }

    /// Whether what was planned would be the same for any caller, at any time.
    pub(crate) fn is_timeless(&self) -> bool {
        let noted = self.0.lock();
        !noted.is_momentary && !noted.is_personal
    }

    pub(crate) fn is_momentary(&self) -> bool {
        self.0.lock().is_momentary
    }
}
