//! Users, roles and grants.

use quire_model::catalog::{self, CLUSTER, Level};
use quire_model::names::{self, shown};
use quire_model::principals::{PUBLIC_ID, Principal, ROOT_ID};
use quire_model::{Result, error, limits, refuse};
use quire_proto::entry::Kind;
use quire_proto::{Attribute, Entry, Grant, Right};

use super::{Proposal, exists, parent_of, unless};
use crate::Scope;
use crate::syntax::{Clause, Governing, Making};

/// The most pairs of a right and a grantee in one statement.
const MAX_GRANTS: usize = 100_000;

/// The one change that a user makes to itself. A user who logs in only by token or certificate cannot add a password.
pub(super) fn sets_own_password(scope: &Scope, change: &Governing) -> bool {
    let user = &scope.access.user;
    matches!(change, Governing::Principal { name, clauses, making: Making::Alter { .. }, .. }
        if *name == user.name && *name == *scope.login && user.stored.password.is_some()
            && matches!(clauses.as_slice(), [Clause::Password(Some(_))]))
}

fn of_kind<'a>(scope: &'a Scope, name: &str, is_role: bool) -> Result<&'a Principal> {
    let found = scope.catalog.principals.named(name)?;
    if found.stored.is_role != is_role {
        refuse!(WrongKind, "{} is a {}", shown(name), found.kind());
    }
    Ok(found)
}

pub(super) fn define(scope: &Scope, name: &str, is_role: bool, clauses: &[Clause], making: Making) -> Result<Proposal> {
    let mut grants = Grants::new(scope);
    let (id, mut stored) = match (making, scope.catalog.principals.find(name)) {
        (Making::Define { if_not_exists }, Some(taken)) => return unless(if_not_exists, exists(taken.kind(), name)),
        (Making::Define { .. }, None) => (names::check(name).map(|()| grants.take_id())?, Principal::plain(is_role)),
        (Making::Alter { if_exists: true }, None) => return Ok(Proposal::default()),
        (Making::Alter { .. }, _) => of_kind(scope, name, is_role).map(|found| (found.id, found.stored.clone()))?,
    };
    for clause in clauses {
        match clause {
            Clause::Disabled(true) | Clause::Password(None) | Clause::Clearance(_) if id == ROOT_ID => {
                refuse!(Denied, "root cannot be disabled, or lose its password or its clearance")
            }
            Clause::Password(password) => stored.password = password.as_ref().map(|password| password.verifier()),
            Clause::Tenant(tenant) => {
                tenant.iter().try_for_each(|tenant| names::check(tenant))?;
                stored.tenant.clone_from(tenant);
            }
            Clause::Clearance(level) => stored.clearance = *level,
            Clause::Disabled(disabled) => {
                (stored.disabled, stored.generation) = (*disabled, stored.generation + u64::from(*disabled));
            }
            Clause::Attributes(attributes) => {
                stored.attributes.clear();
                for (name, values) in attributes {
                    names::check(name)?;
                    if values.iter().any(|value| value.len() > limits::SETTING_BYTES) {
                        refuse!(Limit, "a value of an attribute is at most {} bytes", limits::SETTING_BYTES);
                    }
                    if stored.attributes.insert(name.clone(), Attribute { values: values.clone() }).is_some() {
                        refuse!(BadDefinition, "attribute {} is given twice", shown(name));
                    }
                }
            }
            Clause::Roles(roles) => {
                let roles = roles.iter().map(|role| granted(scope, Right::Role, role)).collect::<Result<Vec<_>>>()?;
                grants.revoke(id, |held| held.right() == Right::Role && !roles.contains(held));
                grants.grant(id, &roles)?;
            }
        }
    }
    grants.proposal.put.push(catalog::entry(CLUSTER, id, name, Kind::Principal(stored)));
    Ok(grants.proposal)
}

pub(super) fn drop(scope: &Scope, name: &str, is_role: bool, if_exists: bool) -> Result<Proposal> {
    if if_exists && scope.catalog.principals.find(name).is_none() {
        return Ok(Proposal::default());
    }
    let id = of_kind(scope, name, is_role)?.id;
    if [ROOT_ID, PUBLIC_ID].contains(&id) {
        refuse!(DependedOn, "{name} is built in, and cannot be dropped");
    }
    let mut rules = scope.catalog.all_rules().flat_map(|(_, rules)| rules.all());
    if let Some((kind, rule)) = rules.find(|(_, rule)| rule.stored.roles.contains(&id)) {
        refuse!(
            DependedOn,
            "{kind} {} of table {} names {}",
            shown(&rule.stored.name),
            shown(&rule.table.name),
            shown(name)
        );
    }
    Ok(Proposal::of(vec![Entry { parent: CLUSTER, id, ..Entry::default() }], Vec::new()))
}

pub(super) fn grant(scope: &Scope, rights: &[(Right, String)], grantees: &[String], revokes: bool) -> Result<Proposal> {
    if rights.len() * grantees.len() > MAX_GRANTS {
        refuse!(Limit, "a statement makes or revokes at most {MAX_GRANTS} grants");
    }
    let rights = rights.iter().map(|(right, name)| granted(scope, *right, name)).collect::<Result<Vec<_>>>()?;
    let grantees = grantees.iter().map(|name| Ok(scope.catalog.principals.named(name)?.id));
    let mut grants = Grants::new(scope);
    for grantee in grantees.collect::<Result<std::collections::BTreeSet<_>>>()? {
        if revokes { grants.revoke(grantee, |held| rights.contains(held)) } else { grants.grant(grantee, &rights)? }
    }
    Ok(grants.proposal)
}

fn granted(scope: &Scope, right: Right, name: &str) -> Result<Grant> {
    let (catalog, database) = (&scope.catalog, || parent_of(scope, Level::Branch));
    let on = match right {
        Right::Admin => {
            let database = catalog.child(Level::Database, parent_of(scope, Level::Database)?, name)?;
            if !scope.access.has(Right::Admin, database) {
                refuse!(Denied, "only root and its admins grant ADMIN on database {}", shown(name));
            }
            database
        }
        Right::Tenant => names::check(name).and_then(|()| database())?,
        Right::Purpose => catalog
            .purpose(database()?, name)
            .ok_or_else(|| error!(UnknownObject, "purpose {} does not exist", shown(name)))?,
        Right::Branch => catalog.child(Level::Branch, database()?, name)?,
        Right::Role => match of_kind(scope, name, true)?.id {
            PUBLIC_ID => refuse!(BadGrant, "everyone is in role public already"),
            role => role,
        },
        Right::Impersonate => catalog.principals.named(name)?.id,
        _ => scope.relation(name)?.id().0,
    };
    Ok(Grant { right: right.into(), on, tenant: if right == Right::Tenant { name.into() } else { String::new() } })
}

/// Gathers grants and revokes into one proposal.
struct Grants<'a> {
    scope: &'a Scope,
    next_id: u64,
    proposal: Proposal,
}

impl<'a> Grants<'a> {
    fn new(scope: &'a Scope) -> Self {
        Self { scope, next_id: scope.catalog.next_id, proposal: Proposal::default() }
    }

    fn take_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id - 1
    }

    fn grant(&mut self, grantee: u64, grants: &[Grant]) -> Result<()> {
        let principals = &self.scope.catalog.principals;
        let mut held: std::collections::HashSet<_> =
            principals.grants_to(grantee).iter().map(|(_, held)| held).collect();
        for grant in grants.iter().filter(|grant| held.insert(grant)) {
            if grant.right() == Right::Role && principals.with_roles([grant.on]).contains(&grantee) {
                let name = |id| shown(principals.with_id(id).map_or("", |role| &role.name));
                refuse!(
                    BadGrant,
                    "role {} is, or is in, role {}, so the grant would make a cycle",
                    name(grant.on),
                    name(grantee)
                );
            }
            let id = self.take_id();
            self.proposal.put.push(catalog::entry(grantee, id, "", Kind::Grant(grant.clone())));
        }
        Ok(())
    }

    fn revoke(&mut self, grantee: u64, is_revoked: impl Fn(&Grant) -> bool) {
        let revoked = self.scope.catalog.principals.grants_to(grantee).iter().filter(|(_, held)| is_revoked(held));
        self.proposal.drop.extend(revoked.map(|(id, _)| Entry { parent: grantee, id: *id, ..Entry::default() }));
    }
}
