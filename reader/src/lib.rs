//! The reader role: it logs callers in, and runs their statements. It owns no table data.
//!
//! Every door calls the one [`Reader::execute`], so whatever must hold for all statements is done behind that call.

mod commit;
mod connection;
mod definitions;
mod interrupt;
mod turn;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{Schema, SchemaRef};
pub use connection::Connection;
use futures::FutureExt;
use parking_lot::Mutex;
use quire_model::catalog::{Catalog, Level};
use quire_model::settings::{self, Settings};
use quire_model::{BranchId, Result, Type, error, ipc, password, refuse};
use quire_proto::{Coordinator, Writer};
use quire_query::syntax::{Parsed, Statement};
use quire_query::{Branch, Engine, Scope};
pub use quire_query::{Rows, syntax};
use quire_store::{BranchCopy, CatalogCopy};
use tokio_util::sync::CancellationToken;

use crate::interrupt::Interrupt;

pub struct Reader {
    engine: Arc<Engine>,
    catalog: CatalogCopy,
    coordinator: Arc<dyn Coordinator>,
    writer: Arc<dyn Writer>,
    defaults: Settings,
    branches: Mutex<HashMap<BranchId, Arc<BranchCopy>>>,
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
    pub cancel: CancellationToken,
}

impl Request {
    pub fn new(statement: Arc<Parsed>) -> Self {
        Self { statement, parameters: None, rows: None, settings: Vec::new(), cancel: CancellationToken::new() }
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
}

/// One request, as its steps see it.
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
        coordinator: Arc<dyn Coordinator>,
        writer: Arc<dyn Writer>,
        defaults: Settings,
    ) -> Self {
        let (branches, defining) = Default::default();
        Self { engine: Arc::new(engine), catalog, coordinator, writer, defaults, branches, defining }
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
        let Request { statement, parameters, rows, settings, cancel } = request;
        let mut call = self.call(connection, &statement, &settings, cancel)?;
        call.parameters = checked_parameters(&statement, parameters)?;
        let outcome = std::panic::AssertUnwindSafe(call.run(rows)).catch_unwind().await;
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
        let described = match &statement.statement {
            Statement::Query(select) => quire_query::describe(&call.scope().await?, select, &statement.parameters),
            Statement::Write(write) => {
                quire_query::write::describe(&call.scope().await?, write).map(|result| (result, untyped.clone()))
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

    fn copy_of(&self, branch: BranchId, catalog: &Catalog) -> Arc<BranchCopy> {
        let mut branches = self.branches.lock();
        if !branches.contains_key(&branch) {
            branches.retain(|id, _| catalog.has_branch(*id));
        }
        branches.entry(branch).or_insert_with(|| Arc::new(BranchCopy::new(branch, self.writer.clone()))).clone()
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

impl Call<'_> {
    /// A catalog and a snapshot that were both current at one moment.
    async fn scope(&self) -> Result<Scope> {
        const TRIES: usize = 100;
        let Reader { engine, catalog: copy, writer, .. } = self.reader;
        for _ in 0..TRIES {
            let catalog = copy.current();
            let branch = match catalog.locate(&self.settings.location, Level::Branch).map(BranchId) {
                Ok(id) => Ok(Branch {
                    id,
                    snapshot: self.reader.copy_of(id, &catalog).snapshot().await?,
                    writer: writer.clone(),
                }),
                Err(unknown) => Err(unknown),
            };
            if copy.current().version == catalog.version {
                return Ok(Scope {
                    now: branch.as_ref().map_or_else(|_| engine.clock.now(), |branch| branch.snapshot.now),
                    engine: engine.clone(),
                    principal: self.connection.principal.clone(),
                    settings: self.settings.clone(),
                    last_commit: self.connection.last_commit(),
                    parameters: self.parameters.clone(),
                    trace: Arc::default(),
                    catalog,
                    branch,
                });
            }
        }
        Err(error!(Conflict, "definitions are changing too fast for the statement to start"))
    }

    /// The rarer statements are boxed, since every statement pays to move a future as large as its largest branch.
    async fn run(&self, rows: Option<Rows>) -> Result<Outcome> {
        let rows = match &self.parsed.statement {
            Statement::Query(select) => return self.read(async |scope| quire_query::query(scope, select).await).await,
            Statement::Explain { query, analyze, verbose } => {
                return self.read(async |scope| quire_query::explain(scope, query, *analyze, *verbose).await).await;
            }
            Statement::Write(write) => return self.write(write).await,
            Statement::Fill(fill) => return Box::pin(self.fill(fill, rows)).await,
            Statement::Info(table) => quire_query::info(&self.scope().await?, table.as_deref())?,
            Statement::Show(Some(name)) => Rows::of(vec![(name, text([self.settings.get(name)?]))])?,
            Statement::Show(None) => {
                let values = settings::NAMES.iter().map(|name| self.settings.get(name)).collect::<Result<Vec<_>>>()?;
                Rows::of(vec![("name", text(settings::NAMES)), ("setting", text(values))])?
            }
            Statement::Define(definition) => Box::pin(self.define(definition)).await.map(|()| Rows::none())?,
            Statement::Set { name, value, is_local } => {
                self.connection.set(&self.reader.catalog(), name, value.as_deref(), *is_local).map(|()| Rows::none())?
            }
            Statement::ResetAll => {
                self.connection.reset_all();
                Rows::none()
            }
            Statement::Flush => {
                let branch = self.reader.catalog().locate(&self.settings.location, Level::Branch)?;
                self.interrupt
                    .guard(async { Ok(self.reader.writer.flush(quire_proto::FlushRequest { branch }).await?) })
                    .await?;
                Rows::none()
            }
            Statement::Empty => Rows::none(),
        };
        Ok(Outcome::of(rows))
    }

    async fn read(&self, plan: impl AsyncFnOnce(&Scope) -> Result<Rows>) -> Result<Outcome> {
        let scope = self.scope().await?;
        let rows = self.interrupt.guard(plan(&scope)).await?;
        Ok(Outcome { rows, count: None, access_path: scope.trace.access_path() })
    }
}

fn text(values: impl IntoIterator<Item = impl AsRef<str>>) -> ArrayRef {
    Arc::new(StringArray::from_iter_values(values))
}
