//! Flight SQL's own calls for transactions and savepoints. Each is the statement of that name on the caller's connection.
//!
//! A transaction's id is its number on the connection. A savepoint's is that and then a random name.

use arrow_flight::sql::{ActionEndSavepointRequest, ActionEndTransactionRequest, EndTransaction};
use bytes::Bytes;
use quire_model::{Result, error, password, refuse};

use super::statements::Calls;

const ID_BYTES: usize = 8;

impl Calls<'_> {
    fn open_id(&self) -> Option<Bytes> {
        self.caller.session.connection.transaction_number().map(|number| number.to_be_bytes().to_vec().into())
    }

    /// Whether a statement names a transaction, which must then be the open one.
    pub fn is_in(&self, transaction: Option<Bytes>) -> Result<bool> {
        match transaction.filter(|id| !id.is_empty()) {
            None => Ok(false),
            id if id == self.open_id() => Ok(true),
            _ => refuse!(NoTransaction, "the transaction has ended, or is not this connection's"),
        }
    }

    /// Whether the open transaction was begun by a call, so that only statements that name it are part of it.
    pub fn is_named_only(&self) -> bool {
        let session = &self.caller.session;
        session.connection.transaction_number().is_some_and(|open| *session.begun_by_call.lock() == Some(open))
    }

    async fn control(&self, statement: &str, transaction: Option<Bytes>) -> Result<()> {
        self.update(self.parsed(statement, transaction)?, None).await.map(drop)
    }

    pub async fn begin(&self) -> Result<Bytes> {
        if self.open_id().is_some() {
            refuse!(InTransaction, "a connection has one transaction at a time");
        }
        self.control("BEGIN", None).await?;
        *self.caller.session.begun_by_call.lock() = self.caller.session.connection.transaction_number();
        self.open_id().ok_or_else(|| error!(NoTransaction, "the transaction ended as it began"))
    }

    pub async fn end(&self, request: ActionEndTransactionRequest) -> Result<()> {
        let (id, has_failed) = (Some(request.transaction_id.clone()), self.caller.session.connection.has_failed());
        match request.action() {
            // A refused commit has ended the transaction, and a client then rolls it back.
            EndTransaction::Rollback if id != self.open_id() => Ok(()),
            EndTransaction::Rollback => self.control("ROLLBACK", id).await,
            EndTransaction::Commit if request.transaction_id.is_empty() => {
                refuse!(Protocol, "the call names no transaction")
            }
            EndTransaction::Commit => {
                self.control("COMMIT", id).await?;
                // This call has no result in which to say that nothing was committed.
                if has_failed {
                    refuse!(TransactionFailed, "a statement of the transaction failed, so it was rolled back");
                }
                Ok(())
            }
            EndTransaction::Unspecified => refuse!(Protocol, "the call says neither commit nor roll back"),
        }
    }

    pub async fn begin_savepoint(&self, transaction: Bytes) -> Result<Bytes> {
        let name = password::secret();
        self.control(&format!("SAVEPOINT {}", quire_model::names::quoted(&name)), Some(transaction.clone())).await?;
        Ok([&transaction, name.as_bytes()].concat().into())
    }

    pub async fn end_savepoint(&self, request: ActionEndSavepointRequest) -> Result<()> {
        // `arrow-flight` does not export this enum.
        let verb = match request.action {
            1 => "RELEASE SAVEPOINT",
            2 => "ROLLBACK TO SAVEPOINT",
            _ => refuse!(Protocol, "the call says neither release nor roll back"),
        };
        let Some((transaction, name)) = request.savepoint_id.split_at_checked(ID_BYTES) else {
            refuse!(UnknownSavepoint, "the id is not a savepoint's");
        };
        let name = quire_model::names::quoted(&String::from_utf8_lossy(name));
        self.control(&format!("{verb} {name}"), Some(transaction.to_vec().into())).await
    }
}
