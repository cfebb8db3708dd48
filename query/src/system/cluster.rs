//! `system.nodes` and `system.cache`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::{ArrayRef, BooleanArray};
use quire_model::Result;
use quire_model::Type::{Bool, Int, String};
use quire_proto::{Empty, Member, Role};

use super::{Listing, numbers, once, texts};
use crate::Scope;

pub(super) fn nodes() -> Listing {
    let fields = vec![("node", String), ("roles", String), ("live", Bool), ("raft_leader", Bool), ("raft_voter", Bool)];
    Listing { fields, rows: |scope| once(node_rows(scope)) }
}

async fn node_rows(scope: Scope) -> Result<Vec<ArrayRef>> {
    let survey = scope.engine.governance.coordinator.survey(Empty {}).await?;
    let (members, group) = (survey.roster.unwrap_or_default().members, survey.group.unwrap_or_default());
    let node = |name: &std::string::String| {
        let (roles, raft_id) = (vec![Role::Coordinator.into()], group.voters.get(name).copied().unwrap_or_default());
        members.get(name).cloned().unwrap_or_else(|| Member { name: name.clone(), roles, raft_id, ..Member::default() })
    };
    let nodes = Vec::from_iter(BTreeSet::from_iter(members.keys().chain(group.voters.keys())).into_iter().map(node));
    let flags =
        |holds: &dyn Fn(&Member) -> bool| Arc::new(BooleanArray::from_iter(nodes.iter().map(|node| Some(holds(node)))));
    Ok(vec![
        texts(nodes.iter().map(|node| Some(&node.name))),
        texts(nodes.iter().map(|node| Some(Vec::from_iter(node.roles().map(Role::word)).join(",")))),
        flags(&|node| node.is_live),
        flags(&|node| node.name == group.leader),
        flags(&|node| group.voters.get(&node.name) == Some(&node.raft_id)),
    ])
}

pub(super) fn cache() -> Listing {
    Listing { fields: vec![("tier", String), ("hits", Int), ("misses", Int)], rows: |scope| once(cache_rows(scope)) }
}

async fn cache_rows(scope: Scope) -> Result<Vec<ArrayRef>> {
    let tiers = scope.engine.files.cache.tiers();
    Ok(vec![
        texts(tiers.iter().map(|(tier, _)| Some(tier))),
        numbers(tiers.iter().map(|(_, counts)| Some(counts.hits.load(Ordering::Relaxed)))),
        numbers(tiers.iter().map(|(_, counts)| Some(counts.misses.load(Ordering::Relaxed)))),
    ])
}
