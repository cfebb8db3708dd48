//! Makes definitions.

use quire_model::catalog::Level;
use quire_model::{BranchId, Code, Result};
use quire_proto::TakeTurnRequest;
use quire_query::Scope;
use quire_query::define::{self, Proposal};
use quire_query::syntax::Definition;

use crate::Call;
use crate::turn::HeldTurn;

const MAX_TRIES: usize = 20;
/// The catalog keeps every definition's text for good, so it keeps only the start of a long one.
const MAX_KEPT_BYTES: usize = 16 << 10;

impl Call<'_> {
    pub(crate) async fn define(&self, definition: &Definition) -> Result<()> {
        let _alone = self.interrupt.guard(async { Ok(self.reader.defining.lock().await) }).await?;
        let mut tries = 0;
        loop {
            let checked = async {
                let turn = self.hold_still(define::checked_table(definition)).await?;
                let scope = self.scope().await?;
                Ok((define::propose(&scope, definition).await?, scope, turn))
            };
            let (proposal, scope, _turn) = self.interrupt.guard(checked).await?;
            match self.send(&scope, proposal).await {
                Err(lost) if lost.code == Code::Conflict && tries < MAX_TRIES => tries += 1,
                outcome => return outcome,
            }
        }
    }

    async fn hold_still(&self, table: Option<&str>) -> Result<Option<HeldTurn>> {
        let catalog = self.reader.catalog();
        let branch = catalog.locate(&self.settings.location, Level::Branch).ok();
        let found =
            branch.zip(table).and_then(|(branch, name)| Some((branch, catalog.find(BranchId(branch), name)?.id())));
        let Some((branch, table)) = found else { return Ok(None) };
        HeldTurn::take(&self.reader.writer, TakeTurnRequest { branch, tables: vec![table.0] }).await.map(Some)
    }

    pub(crate) async fn send(&self, scope: &Scope, Proposal { drop, put }: Proposal) -> Result<()> {
        if drop.is_empty() && put.is_empty() {
            return Ok(());
        }
        let text = &self.parsed.text;
        let (principal, statement) =
            (scope.principal.clone(), text[..text.floor_char_boundary(MAX_KEPT_BYTES)].to_owned());
        let definition = quire_proto::Definition {
            based_on: scope.catalog.version,
            drop,
            put,
            principal,
            statement,
            time: scope.now.0,
        };
        self.reader.coordinator.define(definition).await?;
        Ok(())
    }
}
