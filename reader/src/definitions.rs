//! Makes definitions.

use quire_model::catalog::{Level, UNNAMED};
use quire_model::names::shown;
use quire_model::{BranchId, Code, Result, refuse};
use quire_proto::entry::Kind;
use quire_proto::{SyncRequest, TakeTurnRequest};
use quire_query::Scope;
use quire_query::define::{self, Proposal};
use quire_query::syntax::Definition;

use crate::turn::HeldTurn;
use crate::{Call, is_of_cluster};

const MAX_TRIES: usize = 20;
/// The catalog keeps every definition's text for good, so it keeps only the start of a long one.
const MAX_KEPT_BYTES: usize = 16 << 10;

impl Call<'_> {
    pub(crate) async fn define(&self, definition: &Definition) -> Result<()> {
        define::authorize(&self.scope().await?, definition)?;
        let _alone = self.interrupt.guard(async { Ok(self.reader.defining.lock().await) }).await?;
        let mut tries = 0;
        loop {
            let checked = async {
                let turn = self.hold_still(define::checked_table(definition)).await?;
                let scope = self.scope().await?;
                let proposal = define::propose(&scope, definition).await?;
                if let Definition::DropContainer { level: Level::Branch, name, .. } = definition
                    && proposal.drop.iter().any(|branch| self.reader.visits.is_in_use(BranchId(branch.id)))
                {
                    refuse!(InUse, "branch {} is in use by another connection, or by a transaction", shown(name));
                }
                Ok((proposal, scope, turn))
            };
            let (proposal, scope, turn) = self.interrupt.guard(checked).await?;
            match self.send(&scope, proposal, turn).await {
                Err(lost) if lost.code == Code::Conflict && tries < MAX_TRIES => tries += 1,
                outcome => return outcome,
            }
        }
    }

    /// A definition is durable at once, so the commits that it is checked against, or follows, must be too.
    async fn hold_still(&self, table: Option<&str>) -> Result<Option<HeldTurn>> {
        let (catalog, writer) = (self.reader.catalog(), self.reader.writer());
        let Ok(branch) = catalog.locate(&self.settings.location, Level::Branch) else { return Ok(None) };
        let turn = match table.and_then(|name| catalog.find(BranchId(branch), name)) {
            Some(table) => Some(HeldTurn::take(writer, TakeTurnRequest { branch, tables: vec![table.id().0] }).await?),
            None => None,
        };
        writer.sync(SyncRequest { branch, through: None }).await?;
        Ok(turn)
    }

    pub(crate) async fn send(
        &self,
        scope: &Scope,
        Proposal { drop, put, files }: Proposal,
        turn: Option<HeldTurn>,
    ) -> Result<()> {
        if drop.is_empty() && put.is_empty() {
            return Ok(());
        }
        // A table with no name is only a step toward the definition that names it.
        let text = if put.iter().any(|entry| entry.name == UNNAMED && matches!(entry.kind, Some(Kind::Table(_)))) {
            "".into()
        } else {
            self.parsed.told()
        };
        let definition = quire_proto::Definition {
            based_on: scope.catalog.version,
            drop,
            put,
            principal: scope.access.user.name.clone(),
            statement: text[..text.floor_char_boundary(MAX_KEPT_BYTES)].to_owned(),
            time: scope.now.0,
            database: if is_of_cluster(self.parsed) { 0 } else { scope.database },
        };
        self.trail.begin_effect()?;
        // On a task of its own, so that the turn lasts until the definition is made even if the caller leaves.
        let coordinator = self.reader.coordinator.clone();
        let made = tokio::spawn(async move {
            let (_turn, defining) = (turn, coordinator.define(definition));
            match &files {
                Some((staging, _)) => staging.offer(defining).await,
                None => Ok(defining.await?),
            }
        });
        made.await.map_err(std::io::Error::from)??;
        self.trail.facts.lock().catalog_version = scope.catalog.version + 1;
        Ok(())
    }
}
