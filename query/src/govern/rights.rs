//! The grants and the purpose that a statement needs.

use std::sync::Arc;

use quire_model::access::{TABLE_RIGHTS, word};
use quire_model::catalog::Relation;
use quire_model::names::{shown, suggestion};
use quire_model::{Result, Table, TableId, refuse};
use quire_proto::Right;

use crate::Scope;

impl Scope {
    /// Whether the caller has any right on the table or view, and so is told of it.
    pub(crate) fn knows(&self, relation: TableId) -> bool {
        self.is_admin || TABLE_RIGHTS.into_iter().any(|right| self.access.has(right, relation.0))
    }

    /// A table or view that the statement names. No refusal hints at one that the caller is not told of.
    pub fn relation(&self, name: &str) -> Result<&Relation> {
        let branch = self.branch()?.id;
        let Some(relation) = self.catalog.find(branch, name) else {
            let known = self.catalog.relations(branch).filter(|(_, relation)| self.knows(relation.id()));
            refuse!(
                UnknownTable,
                "table {} does not exist{}",
                shown(name),
                suggestion(name, known.map(|(name, _)| name))
            );
        };
        self.notes.named(name);
        if !self.knows(relation.id()) {
            refuse!(Denied, "user {} has no grant on table {}", shown(&self.access.user.name), shown(name));
        }
        Ok(relation)
    }

    pub fn table(&self, name: &str) -> Result<&Arc<Table>> {
        self.relation(name)?;
        self.catalog.table(self.branch()?.id, name)
    }

    pub(crate) fn require(&self, rights: &[Right], relation: TableId, name: &str) -> Result<()> {
        if self.is_admin {
            return Ok(());
        }
        if let Some(right) = rights.iter().find(|right| !self.access.has(**right, relation.0)) {
            refuse!(Denied, "user {} lacks {} on table {}", shown(&self.access.user.name), word(*right), shown(name));
        }
        if self.settings.purpose.is_none()
            && self.catalog.rules(relation).is_some_and(|rules| rules.stored.requires_purpose)
        {
            refuse!(Denied, "table {} requires a purpose; start the statement with PURPOSE 'name'", shown(name));
        }
        // Derived rows are read with the rights that their sources are.
        let table = self.branch.as_ref().ok().and_then(|branch| self.catalog.table_with(branch.id, relation));
        table.iter().flat_map(|table| table.texts()).try_for_each(|texts| {
            let source = self.source(texts.table)?;
            self.require(rights, source.id, &source.name)
        })
    }

    pub fn require_admin(&self, what: &str) -> Result<()> {
        if !self.is_admin {
            refuse!(
                Denied,
                "{what} is for root and the database's admins, and user {} is neither",
                shown(&self.access.user.name)
            );
        }
        Ok(())
    }

    pub fn require_root(&self, what: &str) -> Result<()> {
        if !self.access.is_root() {
            refuse!(Denied, "{what} is for root alone");
        }
        Ok(())
    }

    /// A purpose that is stated must be granted, whether or not a table requires one.
    pub fn check_purpose(&self) -> Result<()> {
        let Some(name) = &self.settings.purpose else { return Ok(()) };
        match self.catalog.purpose(self.database, name) {
            Some(purpose) if self.is_admin || self.access.has(Right::Purpose, purpose) => Ok(()),
            _ => refuse!(
                Denied,
                "purpose {} is not defined, or not granted to user {}",
                shown(name),
                shown(&self.access.user.name)
            ),
        }
    }
}
