//! A table's policies and masks, as the catalog holds them.
//!
//! They are the sum of several entries. The one with the table's id has the switches, and each rule gets one of its own.
//! The coordinators keep every definition for good, so a definition must not repeat the rules that it leaves alone.

use std::sync::Arc;

use quire_proto::entry::Kind;
use quire_proto::{self as proto};

use crate::{Result, Table, TableId, error};

#[derive(Debug, Default, Clone)]
pub struct Rules {
    pub database: u64,
    pub stored: proto::Rules,
    pub policies: Vec<Rule>,
    pub masks: Vec<Rule>,
}

#[derive(Debug, Clone)]
pub struct Rule {
    pub stored: proto::Rule,
    /// Its table as it was, with only the fields that it needs.
    pub table: Arc<Table>,
    /// The id of the entry that holds it.
    pub holder: u64,
}

impl Rule {
    pub fn new(stored: &proto::Rule, holder: u64) -> Result<Self> {
        match &stored.table {
            Some(entry @ proto::Entry { kind: Some(Kind::Table(table)), .. }) => {
                Ok(Self { stored: stored.clone(), table: Arc::new(Table::from_entry(entry, table)?), holder })
            }
            _ => Err(error!(Damaged, "a policy or mask lacks its table")),
        }
    }
}

impl Rules {
    /// The table that an entry is about.
    pub(crate) fn table_of(entry: &proto::Entry, stored: &proto::Rules) -> TableId {
        let table = stored.policies.iter().chain(&stored.masks).find_map(|rule| rule.table.as_ref());
        TableId(table.map_or(entry.id, |table| table.id))
    }

    pub(crate) fn add(&mut self, entry: &proto::Entry, stored: &proto::Rules) -> Result<()> {
        let read =
            |rules: &[proto::Rule]| rules.iter().map(|rule| Rule::new(rule, entry.id)).collect::<Result<Vec<_>>>();
        self.policies.extend(read(&stored.policies)?);
        self.masks.extend(read(&stored.masks)?);
        self.stored.policies.extend_from_slice(&stored.policies);
        self.stored.masks.extend_from_slice(&stored.masks);
        self.stored.enforces_policies |= stored.enforces_policies;
        self.stored.requires_purpose |= stored.requires_purpose;
        self.database = entry.parent;
        Ok(())
    }

    /// Each with the word for its kind.
    pub fn all(&self) -> impl Iterator<Item = (&'static str, &Rule)> {
        self.policies.iter().map(|rule| ("policy", rule)).chain(self.masks.iter().map(|rule| ("mask", rule)))
    }
}
