//! A table's policies and masks, as the catalog holds them.

use std::sync::Arc;

use quire_proto::entry::Kind;
use quire_proto::{self as proto};

use crate::{Result, Table, error};

#[derive(Debug, Clone)]
pub struct Rules {
    pub database: u64,
    /// The catalog version that last changed them.
    pub defined_at: u64,
    pub stored: proto::Rules,
    pub policies: Vec<Rule>,
    pub masks: Vec<Rule>,
}

#[derive(Debug, Clone)]
pub struct Rule {
    pub stored: proto::Rule,
    /// Its table as it was, with only the fields that it needs.
    pub table: Arc<Table>,
}

impl Rule {
    pub fn new(stored: &proto::Rule) -> Result<Self> {
        match &stored.table {
            Some(entry @ proto::Entry { kind: Some(Kind::Table(table)), .. }) => {
                Ok(Self { stored: stored.clone(), table: Arc::new(Table::from_entry(entry, table)?) })
            }
            _ => Err(error!(Damaged, "a policy or mask lacks its table")),
        }
    }
}

impl Rules {
    pub(crate) fn from_entry(entry: &proto::Entry, stored: &proto::Rules) -> Result<Self> {
        let read = |rules: &[proto::Rule]| rules.iter().map(Rule::new).collect::<Result<_>>();
        let (policies, masks) = (read(&stored.policies)?, read(&stored.masks)?);
        Ok(Self { database: entry.parent, defined_at: entry.defined_at, stored: stored.clone(), policies, masks })
    }

    /// Each with the word for its kind.
    pub fn all(&self) -> impl Iterator<Item = (&'static str, &Rule)> {
        self.policies.iter().map(|rule| ("policy", rule)).chain(self.masks.iter().map(|rule| ("mask", rule)))
    }
}
