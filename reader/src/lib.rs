//! The reader role: it logs callers in, and runs their statements. It owns no table data.
//!
//! Every door calls the one [`Reader::execute`], so whatever must hold for all statements is done behind that call.

mod commit;
mod connection;
mod definitions;
mod fill;
mod interrupt;
mod repeats;
mod run;
mod transaction;
mod turn;
mod visits;

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
pub use connection::Connection;
use futures::FutureExt;
use quire_model::catalog::{Catalog, Level, MAIN};
use quire_model::settings::Settings;
use quire_model::{BranchId, Result, Type, ipc, password, refuse};
use quire_proto::{Coordinator, Indexer, Writer};
use quire_query::syntax::{Parsed, Statement};
use quire_query::{Engine, Scope};
pub use quire_query::{Rows, SYSTEM_TABLES, syntax};
use quire_store::{Branches, CatalogCopy};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::interrupt::Interrupt;
use crate::visits::Visits;

pub struct Reader {
    engine: Arc<Engine>,
    catalog: CatalogCopy,
    branches: Arc<Branches>,
    coordinator: Arc<dyn Coordinator>,
    indexer: Arc<dyn Indexer>,
    defaults: Settings,
    visits: Visits,
    /// This reader's definitions go one at a time, so that they do not lose to each other.
    defining: tokio::sync::Mutex<()>,
}

pub struct Request {
    pub statement: Arc<Parsed>,
    /// A column a parameter. With several rows, a write runs once for each.
    pub parameters: Option<RecordBatch>,
    /// The rows of a bulk load.
    pub rows: Option<Rows>,
    /// Settings for this request alone.
    pub settings: Vec<(String, String)>,
    /// Whether it runs by itself even if the connection has a transaction.
    pub stands_alone: bool,
    pub cancel: CancellationToken,
}

impl Request {
    pub fn new(statement: Arc<Parsed>) -> Self {
        Self {
            statement,
            parameters: None,
            rows: None,
            settings: Vec::new(),
            stands_alone: false,
            cancel: CancellationToken::new(),
        }
    }
}

/// When this is returned a write has taken effect. A query runs as its rows are read.
pub struct Outcome {
    pub rows: Rows,
    /// How many rows a write changed.
    pub count: Option<u64>,
    pub access_path: String,
}

impl Outcome {
    fn of(rows: Rows) -> Self {
        Self { rows, count: None, access_path: String::new() }
    }

    fn written(count: u64, commit: Option<u64>) -> Result<Self> {
        Ok(Self { count: Some(count), ..Self::of(quire_query::write::summary(count, commit)?) })
    }
}

/// One request, as its steps see it.
#[derive(Clone)]
struct Call<'a> {
    reader: &'a Reader,
    connection: &'a Connection,
    parsed: &'a Parsed,
    settings: Arc<Settings>,
    parameters: Option<RecordBatch>,
    interrupt: Interrupt,
}

impl Reader {
    pub fn new(
        engine: Engine,
        catalog: CatalogCopy,
        branches: Arc<Branches>,
        coordinator: Arc<dyn Coordinator>,
        indexer: Arc<dyn Indexer>,
        defaults: Settings,
    ) -> Self {
        let (visits, defining) = Default::default();
        Self { engine: Arc::new(engine), catalog, branches, coordinator, indexer, defaults, visits, defining }
    }

    fn writer(&self) -> &Arc<dyn Writer> {
        &self.branches.writer
    }

    /// `door` and `client` are the default source and collector of what the connection writes.
    pub fn log_in(&self, user: &str, password: &str, door: &str, client: &str) -> Result<Connection> {
        if !password::matches(self.catalog.current().user(user), password) {
            refuse!(WrongLogin, "wrong user name or password");
        }
        Ok(self.trust(user, door, client))
    }

    /// A connection with no login, for the process that owns the data folder.
    pub fn trust(&self, user: &str, door: &str, client: &str) -> Connection {
        Connection::new(user, Settings { source: door.into(), collector: client.into(), ..self.defaults.clone() })
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.current()
    }

    pub fn parse(&self, text: &str) -> Result<Arc<Parsed>> {
        let is_within_limit = text.len() <= quire_model::limits::STATEMENT_BYTES;
        let _memory =
            is_within_limit.then(|| self.engine.reserve("parsing", syntax::memory_to_parse(text))).transpose()?;
        syntax::parse(text).map(Arc::new)
    }

    pub async fn execute(&self, connection: &Connection, request: Request) -> Result<Outcome> {
        let Request { statement, parameters, rows, settings, stands_alone, cancel } = request;
        let transaction = connection.state.lock().transaction.clone().filter(|_| !stands_alone);
        let call = self
            .call(connection, &statement, &settings, cancel)
            .and_then(|call| Ok(Call { parameters: checked_parameters(&statement, parameters)?, ..call }))
            .inspect_err(|_| transaction.iter().for_each(|transaction| transaction.fail()))?;
        let running = async {
            match transaction {
                Some(transaction) => Box::pin(call.run_in(transaction, rows)).await,
                None => call.run(rows).await,
            }
        };
        let outcome = std::panic::AssertUnwindSafe(running).catch_unwind().await;
        self.note_visit(connection);
        let mut outcome = outcome.unwrap_or_else(|_| Err(interrupt::crashed()))?;
        // A write's result is in memory, and its commit stands whatever the time.
        if outcome.count.is_none() {
            outcome.rows.batches = call.interrupt.guard_rows(outcome.rows.batches);
        }
        Ok(outcome)
    }

    /// The columns of the statement's result and of its parameters, as far as they can be told without running it.
    pub async fn describe(
        &self,
        connection: &Connection,
        statement: &Parsed,
        settings: &[(String, String)],
    ) -> Result<(SchemaRef, SchemaRef)> {
        let call = self.call(connection, statement, settings, CancellationToken::new())?;
        let untyped = statement
            .parameters
            .iter()
            .map(|name| arrow::datatypes::Field::new(name, arrow::datatypes::DataType::Null, true));
        let untyped = Arc::new(Schema::new(untyped.collect::<Vec<_>>()));
        let scope =
            async || Result::<_>::Ok(Scope { is_described: !statement.parameters.is_empty(), ..call.scope().await? });
        let described = match &statement.statement {
            Statement::Query(select) => quire_query::describe(&scope().await?, select, &statement.parameters),
            Statement::Write(write) => {
                quire_query::write::describe(&scope().await?, write).map(|result| (result, untyped.clone()))
            }
            Statement::Transaction(syntax::Control::Commit) => {
                Outcome::written(0, None).map(|outcome| (outcome.rows.schema, untyped.clone()))
            }
            _ => Ok((Arc::new(Schema::empty()), untyped.clone())),
        };
        // What cannot be planned without its parameters' types may well be planned with them.
        described.or_else(|refusal| {
            if statement.parameters.is_empty() { Err(refusal) } else { Ok((Arc::new(Schema::empty()), untyped)) }
        })
    }

    /// The fields of a table or view.
    pub async fn table_schema(
        &self,
        connection: &Connection,
        name: &str,
        settings: &[(String, String)],
    ) -> Result<SchemaRef> {
        let nothing = syntax::parse("")?;
        quire_query::table_schema(
            &self.call(connection, &nothing, settings, CancellationToken::new())?.scope().await?,
            name,
        )
    }

    fn call<'a>(
        &'a self,
        connection: &'a Connection,
        parsed: &'a Parsed,
        overrides: &[(String, String)],
        cancel: CancellationToken,
    ) -> Result<Call<'a>> {
        let settings = connection.settings_with(overrides)?;
        let interrupt = Interrupt::new(cancel, settings.statement_timeout);
        Ok(Call { reader: self, connection, parsed, settings, parameters: None, interrupt })
    }

    /// Notes that the connection is in its branch, unless that is one which cannot be dropped anyway.
    fn note_visit(&self, connection: &Connection) {
        let mut state = connection.state.lock();
        let location = Some(&state.settings.current.location).filter(|location| location.branch != MAIN);
        let branch = location.and_then(|location| self.catalog().locate(location, Level::Branch).ok()).map(BranchId);
        match &state.visit {
            Some(visit) if Some(visit.branch) == branch => *visit.seen.lock() = Some(Instant::now()),
            _ => state.visit = branch.map(|branch| self.visits.start(branch, Some(Instant::now()))),
        }
    }
}

fn checked_parameters(statement: &Parsed, given: Option<RecordBatch>) -> Result<Option<RecordBatch>> {
    let (needed, bound) = (statement.parameters.len(), given.as_ref().map_or(0, RecordBatch::num_columns));
    if needed != bound {
        refuse!(UnknownParameter, "the statement has {needed} parameters, and {bound} were given");
    }
    let Some(given) = given.filter(|_| needed > 0) else { return Ok(None) };
    if given.num_rows() != 1 && !matches!(&statement.statement, Statement::Write(write) if write.returning.is_none()) {
        refuse!(NotSupported, "a statement that returns rows takes one row of parameters, not {}", given.num_rows());
    }
    let columns =
        given.schema_ref().fields().iter().zip(given.columns()).map(|(field, values)| match Type::of(field) {
            Ok(uuid @ Type::Uuid) => {
                Ok((Arc::new(uuid.arrow_field(field.name(), true)), quire_model::convert::convert(values, &uuid)?))
            }
            _ => Ok((field.clone(), values.clone())),
        });
    let (fields, columns): (Vec<_>, Vec<_>) = columns.collect::<Result<_>>()?;
    ipc::batch(Arc::new(Schema::new(fields)), columns, given.num_rows()).map(Some)
}
