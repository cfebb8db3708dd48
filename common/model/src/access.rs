//! All that one caller may do, worked out from one version of the catalog.

use std::collections::BTreeSet;
use std::sync::Arc;

use quire_proto::Right;

use crate::names::shown;
use crate::principals::{PUBLIC_ID, Principal, Principals, ROOT_ID};
use crate::{Result, refuse};

pub const TABLE_RIGHTS: [Right; 5] = [Right::Select, Right::History, Right::Insert, Right::Update, Right::Delete];

/// As `GRANT` spells it.
pub fn word(right: Right) -> &'static str {
    right.as_str_name().trim_start_matches("RIGHT_")
}

#[derive(Debug, PartialEq)]
pub struct Access {
    /// Its id is 0 if only a token knows it.
    pub user: Arc<Principal>,
    /// The user, its roles, and `public`.
    members: BTreeSet<u64>,
    /// The names of its roles, in order.
    pub roles: Vec<String>,
    rights: BTreeSet<(Right, u64)>,
    /// Each with its database.
    tenants: BTreeSet<(u64, String)>,
}

impl Access {
    /// `claimed` are the roles that a token names. Those that are not defined count for nothing.
    pub fn new(principals: &Principals, user: Arc<Principal>, claimed: &[String]) -> Self {
        let claimed = claimed.iter().filter_map(|name| principals.find(name)).filter(|role| role.stored.is_role);
        let members = principals.with_roles(claimed.map(|role| role.id).chain([user.id, PUBLIC_ID]));
        let roles = members.iter().filter(|id| ![user.id, PUBLIC_ID].contains(id));
        let mut roles: Vec<_> = roles.filter_map(|id| Some(principals.with_id(*id)?.name.clone())).collect();
        roles.sort_unstable();
        let grants = members.iter().flat_map(|member| principals.grants_to(*member)).map(|(_, grant)| grant);
        let tenants = grants.clone().filter(|grant| grant.right() == Right::Tenant);
        Self {
            rights: grants.map(|grant| (grant.right(), grant.on)).collect(),
            tenants: tenants.map(|grant| (grant.on, grant.tenant.clone())).collect(),
            user,
            members,
            roles,
        }
    }

    pub fn is_root(&self) -> bool {
        self.user.id == ROOT_ID
    }

    pub fn has(&self, right: Right, on: u64) -> bool {
        self.is_root() || self.rights.contains(&(right, on))
    }

    /// Whether it is, or is in, any of these.
    pub fn is_among(&self, principals: &[u64]) -> bool {
        principals.iter().any(|id| self.members.contains(id))
    }

    /// Its own, and those granted in the database.
    pub fn tenants(&self, database: u64) -> impl Iterator<Item = &str> {
        let granted = self.tenants.iter().filter(move |(within, _)| *within == database);
        granted.map(|(_, tenant)| tenant.as_str()).chain(self.user.stored.tenant.as_deref())
    }

    /// Tells it from every other of the same version of the catalog.
    pub fn identity(&self) -> impl std::hash::Hash {
        (&self.user.name, &self.members)
    }

    /// Exactly the rights of another user. The refusal does not say whether there is one.
    pub fn acting_as(&self, principals: &Principals, name: &str) -> Result<Self> {
        let user = principals.user(name).filter(|user| !user.stored.disabled && (user.id != ROOT_ID || self.is_root()));
        match user.map(|user| Self::new(principals, user.clone(), &[])) {
            Some(other) if other.members.iter().any(|role| self.has(Right::Impersonate, *role)) => Ok(other),
            _ => refuse!(Denied, "user {} may not act as {}", shown(&self.user.name), shown(name)),
        }
    }
}
