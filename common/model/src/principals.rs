//! Users, roles, and what has been granted to each.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use quire_proto::{self as proto, Grant, Right};

use crate::names::{shown, suggestion};
use crate::{Result, error};

pub const ROOT_ID: u64 = 1;
/// The role that everyone is in.
pub const PUBLIC: &str = "public";
pub const PUBLIC_ID: u64 = 5;

#[derive(Debug, Clone, PartialEq)]
pub struct Principal {
    pub id: u64,
    pub name: String,
    pub stored: proto::Principal,
}

#[derive(Debug, Default, Clone)]
pub struct Principals {
    ids: BTreeMap<String, u64>,
    all: HashMap<u64, Arc<Principal>>,
    /// By grantee, each with the id of its entry.
    grants: HashMap<u64, Vec<(u64, Grant)>>,
}

impl Principal {
    /// What a user or role is until a definition says otherwise.
    pub fn plain(is_role: bool) -> proto::Principal {
        proto::Principal { is_role, clearance: 1, ..proto::Principal::default() }
    }

    pub fn kind(&self) -> &'static str {
        if self.stored.is_role { "role" } else { "user" }
    }
}

impl Principals {
    pub(crate) fn add(&mut self, entry: &proto::Entry, stored: &proto::Principal) {
        self.ids.insert(entry.name.clone(), entry.id);
        self.all
            .insert(entry.id, Arc::new(Principal { id: entry.id, name: entry.name.clone(), stored: stored.clone() }));
    }

    pub(crate) fn add_grant(&mut self, entry: &proto::Entry, grant: &Grant) {
        self.grants.entry(entry.parent).or_default().push((entry.id, grant.clone()));
    }

    /// In the order of their names.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Principal>> {
        self.ids.values().map(|id| &self.all[id])
    }

    pub fn with_id(&self, id: u64) -> Option<&Arc<Principal>> {
        self.all.get(&id)
    }

    pub fn find(&self, name: &str) -> Option<&Arc<Principal>> {
        self.with_id(*self.ids.get(name)?)
    }

    pub fn user(&self, name: &str) -> Option<&Arc<Principal>> {
        self.find(name).filter(|found| !found.stored.is_role)
    }

    pub fn named(&self, name: &str) -> Result<&Arc<Principal>> {
        self.find(name).ok_or_else(|| {
            error!(UnknownObject, "user or role {} does not exist{}", shown(name), suggestion(name, self.ids.keys()))
        })
    }

    pub fn grants_to(&self, grantee: u64) -> &[(u64, Grant)] {
        self.grants.get(&grantee).map_or(&[], Vec::as_slice)
    }

    pub fn grants(&self) -> impl Iterator<Item = &Grant> {
        self.grants.values().flatten().map(|(_, grant)| grant)
    }

    /// These principals, and every role that they are in through any number of others.
    pub fn with_roles(&self, members: impl IntoIterator<Item = u64>) -> BTreeSet<u64> {
        let (mut found, mut waiting) = (BTreeSet::new(), Vec::from_iter(members));
        while let Some(member) = waiting.pop() {
            if self.all.contains_key(&member) && found.insert(member) {
                let roles = self.grants_to(member).iter().filter(|(_, grant)| grant.right() == Right::Role);
                waiting.extend(roles.map(|(_, grant)| grant.on));
            }
        }
        found
    }
}
