//! A table's changes in a range of commits, as its caller may see them today.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{LogicalPlanBuilder, ident};
use futures::StreamExt;
use quire_model::access::Access;
use quire_model::{CommitId, Field, Moment, Period, Result, Table, TableId, Timestamp, Window};
use quire_proto::Right;
use quire_store::{CHANGE_COLUMNS, Changes};

use crate::errors::Refused;
use crate::{Rows, Scope, plan, settled, system};

/// A table whose changes the caller may read, as things stand.
pub struct Watched {
    pub table: TableId,
    /// The last commit that changed it, and the branch's last.
    pub changed: CommitId,
    pub last: CommitId,
    rules: (Arc<Access>, Option<quire_proto::Rules>),
    /// Of the tables that the rules read.
    states: Vec<(CommitId, Timestamp)>,
}

impl Watched {
    pub async fn of(scope: &Scope, name: &str) -> Result<Self> {
        let (table, snapshot) = (watched(scope, name)?.id, &scope.branch()?.snapshot);
        let (rules, mut states) = (scope.catalog.rules(table).filter(|_| !scope.is_admin), Vec::new());
        if let Some(rules) = rules {
            states = crate::govern::states(rules, &scope.main().await?, &scope.engine.files).await?;
        }
        let (changed, last) = (snapshot.table(table).last_commit, snapshot.last_write().unwrap_or_default());
        let rules = (scope.access.clone(), rules.map(|rules| rules.stored.clone()));
        Ok(Self { table, changed, last, rules, states })
    }

    /// Whether the caller has the same rights, policies and masks in both.
    pub fn has_rules_of(&self, other: &Self) -> bool {
        self.rules == other.rules
    }

    /// Whether the tables that those read are the same too.
    pub fn has_sight_of(&self, other: &Self) -> bool {
        self.has_rules_of(other) && self.states == other.states
    }
}

fn watched<'a>(scope: &'a Scope, name: &str) -> Result<&'a Arc<Table>> {
    let table = scope.table(name)?;
    scope.require(&[Right::Select, Right::History], table.id, name).map(|()| table)
}

/// The rows have [`CHANGE_COLUMNS`], and then the fields that a commit writes. A commit's endings come before what it adds.
pub async fn changes(scope: &Scope, name: &str, after: CommitId, through: CommitId) -> Result<Rows> {
    let table = watched(scope, name)?;
    let time_of = async |commit: CommitId| match commit.0 {
        0 => Ok((Timestamp::EVER, scope.branch()?.snapshot.clone())),
        _ => settled(scope, Moment::Commit(commit)).await,
    };
    let ((after, _), (through, snapshot)) = (time_of(after).await?, time_of(through).await?);
    let sight = scope.sight(table, &[Right::Select]).await?;
    let fields = Arc::<[Field]>::from_iter(
        table.fields.iter().filter(|field| field.embedding.is_none() && !field.is_inner()).cloned(),
    );
    let permit = scope.with_origins(table, sight.permit, &snapshot, Window::ALL).await?;
    let reader = snapshot.open(table.id, &scope.engine.files).await?.under(permit);
    let head = CHANGE_COLUMNS.iter().map(|(name, ty)| ty.arrow_field(name, true));
    let schema = Schema::new(Vec::from_iter(head.chain(fields.iter().map(|field| field.arrow().with_nullable(true)))));
    let rows = move |_| {
        let (masks, fields) = (sight.masks.clone(), fields.clone());
        let changes = reader.changes(Period { from: after.next(), to: through.next() }, masks.inputs(&fields));
        let shown = move |changes: Result<Changes>| {
            let (head, read) = changes?;
            Ok([&head[..], masks.apply(&fields, read)?.columns()].concat())
        };
        changes.map(shown).boxed()
    };
    let scan = LogicalPlanBuilder::scan(name, provider_as_source(system::gathered(scope, schema, rows)?), None);
    let order = CHANGE_COLUMNS[..2].iter().map(|(name, _)| ident(*name));
    let rows = plan::run(scope, &scan.and_then(|scan| scan.sort_by(order)?.build()).refused()?).await?;
    Ok(Rows::for_clients(&rows.schema, rows.batches))
}
