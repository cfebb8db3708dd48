//! `system.queries` and `CANCEL QUERY`. Callers see and cancel their own statements, and admins those of their database.

use std::time::Duration;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::Int64Type;
use datafusion::sql::sqlparser::ast;
use futures::future::join_all;
use quire_model::Type::{Int, String as TEXT, Timestamptz};
use quire_model::convert::convert;
use quire_model::{Result, error};
use quire_proto::{CancelRequest, Member, QueriesRequest, Role, RunningQuery};

use super::{Listing, is_shown, numbers, once, texts, times};
use crate::Scope;
use crate::plan::constant;

/// A reader that does not answer within this is left out.
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) fn queries() -> Listing {
    let fields = vec![
        ("id", Int),
        ("statement", TEXT),
        ("principal", TEXT),
        ("node", TEXT),
        ("started_at", Timestamptz),
        ("acting_as", TEXT),
        ("database_name", TEXT),
    ];
    Listing { fields, rows: |scope| once(rows(scope)) }
}

/// The oldest first.
async fn running(scope: &Scope) -> Vec<RunningQuery> {
    let (view, readers) = (scope.engine.governance.lease.view(), &scope.engine.cluster.readers);
    let ask =
        |reader: &Member| tokio::time::timeout(PATIENCE, readers.queries(QueriesRequest { node: reader.name.clone() }));
    let replies = join_all(Vec::from_iter(view.roster.live().filter(|node| node.has(Role::Reader)).map(ask))).await;
    let mut all = Vec::from_iter(replies.into_iter().flatten().flatten().flat_map(|reply| reply.queries));
    let own = Some(&scope.access.user.name);
    all.retain(|query| {
        [Some(&query.principal), query.acting_as.as_ref()].contains(&own)
            || (scope.is_admin && is_shown(scope, query.database))
    });
    all.sort_by_key(|query| query.started_at);
    all
}

async fn rows(scope: Scope) -> Result<Vec<ArrayRef>> {
    let all = running(&scope).await;
    Ok(vec![
        numbers(all.iter().map(|query| Some(query.id))),
        texts(all.iter().map(|query| Some(&query.statement))),
        texts(all.iter().map(|query| Some(&query.principal))),
        texts(all.iter().map(|query| Some(&query.node))),
        times(all.iter().map(|query| query.started_at)),
        texts(all.iter().map(|query| query.acting_as.as_ref())),
        texts(all.iter().map(|query| Some(&query.database_name))),
    ])
}

/// The refusal is the same for a statement that has ended and for one of somebody else's.
pub async fn cancel(scope: &Scope, id: &ast::Expr) -> Result<()> {
    let ids = convert(&constant(scope, id, "a query's id")?, &Int)?;
    let id = ids.is_valid(0).then(|| ids.as_primitive::<Int64Type>().value(0) as u64);
    let found = running(scope).await.into_iter().find(|query| Some(query.id) == id);
    let RunningQuery { id, node, .. } =
        found.ok_or_else(|| error!(UnknownObject, "no query with that id is running; system.queries lists them"))?;
    Ok(scope.engine.cluster.readers.cancel(CancelRequest { node, id }).await.map(drop)?)
}
