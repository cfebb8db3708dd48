//! The Model Context Protocol: five tools, each of which is one or two statements of its caller's.

mod statements;

use std::sync::Arc;

use async_trait::async_trait;
use axum::http::request::Parts;
use futures::TryStreamExt;
use quire_model::{Result, error, limits};
use quire_reader::{Request, Rows};
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, ContentBlock, Implementation, ServerCapabilities, ServerConfig};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{RoleServer, ServerHandler, ServiceExt, tool, tool_handler, tool_router};

use self::statements::{Describe, History, Search, Sql};
use crate::callers::Visitor;
pub use crate::callers::check_stands_alone;
use crate::{formats, parameters};

pub(crate) const DOOR: &str = "mcp";
/// The setting by which a statement is kept from writing.
pub const READ_ONLY: &str = "default_transaction_read_only";
/// Of one result, so that it leaves room in a model's context.
const MAX_ROWS: usize = 200;
const MAX_BYTES: usize = 64 << 10;

/// Runs the tools' statements as one caller. None of them may leave anything behind for the next.
#[async_trait]
pub trait Database: Send + Sync {
    /// `parameters` is JSON: a list, an object or null.
    async fn run(&self, sql: &str, parameters: &str, may_write: bool) -> Result<Rows>;
}

#[async_trait]
impl Database for Visitor {
    async fn run(&self, sql: &str, parameters: &str, may_write: bool) -> Result<Rows> {
        let request = self.request(sql, |names| parameters::from_json(names, parameters))?;
        let settings = Vec::from_iter((!may_write).then(|| (READ_ONLY.into(), "on".into())));
        Ok(self.execute(Request { settings, ..request }).await?.rows)
    }
}

/// Over HTTP there is no database of its own, since each request has its caller.
#[derive(Clone)]
pub(crate) struct Tools(Option<Arc<dyn Database>>);

/// It keeps no session, so any reader can answer any request.
pub(crate) fn service() -> StreamableHttpService<Tools, NeverSessionManager> {
    // A page that has rebound its name to this host has no login, so any `Host` will do. No page may call at all.
    let config = StreamableHttpServerConfig::default().disable_allowed_hosts().enforce_origin_validation();
    let config = config.with_legacy_session_mode(false).with_json_response(true);
    StreamableHttpService::new(
        || Ok(Tools(None)),
        Arc::default(),
        config.with_max_request_body_bytes(limits::STATEMENT_BYTES),
    )
}

/// Serves on standard input and output, until that input ends.
pub async fn serve_here(database: Arc<dyn Database>) -> Result<()> {
    let serving = Tools(Some(database)).serve(rmcp::transport::stdio()).await;
    let serving = serving.map_err(|cause| error!(Protocol, "no MCP client has begun on standard input: {cause}"))?;
    Ok(serving.waiting().await.map(drop).map_err(std::io::Error::from)?)
}

/// As `/v1/sql` gives it, with a member `cut` if rows are left out.
async fn capped(Rows { schema, mut batches }: Rows) -> Result<String> {
    let (mut text, mut rows) = (formats::json_head(&schema), 0);
    while let Some(batch) = batches.try_next().await? {
        for row in formats::json_rows(&batch.slice(0, batch.num_rows().min(MAX_ROWS + 1)))? {
            if rows == MAX_ROWS || text.len() + row.len() > MAX_BYTES {
                return Ok(format!(
                    "{text}],\"cut\":\"The result is truncated: it has more than these {rows} rows, and a tool gives at most \
                     {MAX_ROWS} rows and {} KiB. Aggregate, filter, choose fewer fields, or page with ORDER BY, LIMIT and OFFSET.\"}}",
                    MAX_BYTES >> 10
                ));
            }
            text.extend([if rows > 0 { "," } else { "" }, &row]);
            rows += 1;
        }
    }
    Ok(text + "]}")
}

impl Tools {
    /// A refusal is the tool's result, so that the model reads it and can mend its call.
    async fn answer<Work: Future<Output = Result<Rows>>>(
        &self,
        call: RequestContext<RoleServer>,
        work: impl FnOnce(Arc<dyn Database>) -> Work,
    ) -> CallToolResult {
        let visitor = call.extensions.get::<Parts>().and_then(|head| head.extensions.get::<Arc<Visitor>>());
        let database = self.0.clone().or_else(|| Some(visitor?.clone() as _));
        let answered =
            async { capped(work(database.ok_or_else(|| error!(Internal, "the call has no caller"))?).await?).await };
        match call
            .ct
            .run_until_cancelled(answered)
            .await
            .unwrap_or_else(|| Err(error!(Cancelled, "the call was cancelled")))
        {
            Ok(text) => CallToolResult::success(vec![ContentBlock::text(text)]),
            Err(refusal) => CallToolResult::error(vec![ContentBlock::text(refusal.to_string())]),
        }
    }
}

#[tool_router]
impl Tools {
    /// Lists the tables and views that you may use, with their fields. With `table`, lists that table's fields, key
    /// and indexes. Call it first.
    #[tool(annotations(read_only_hint = true))]
    async fn describe(
        &self,
        Parameters(asked): Parameters<Describe>,
        call: RequestContext<RoleServer>,
    ) -> CallToolResult {
        self.answer(call, async |database| asked.run(&*database).await).await
    }

    /// Runs one read-only SQL statement, in PostgreSQL's dialect. Give values in `params`, as `$1` or `$name`.
    ///
    /// Time: every row keeps its history. End a query with `AS OF '2024-03-25 14:30'` or `AS OF COMMIT 42` to see
    /// what every table showed then. For one table, write `FROM t FOR SYSTEM_TIME AS OF x` (what was believed then)
    /// and `FOR VALID_TIME AS OF x` (what was true in the world then); each also takes `FROM x TO y` and `ALL`.
    ///
    /// Provenance: `*` leaves out `_valid_from`, `_valid_to`, `_system_from`, `_system_to`, `_commit`, `_principal`,
    /// `_source` and `_confidence`. Name them to see when, from whom and from where a row came.
    ///
    /// Search: `WHERE body MATCHES $q` needs every word, and `MATCHES ANY $q` one. Rank with
    /// `ORDER BY search::score(body, $q) DESC LIMIT 10`, and quote with `search::snippet(body, $q)`. Nearest vectors:
    /// `ORDER BY vector::cosine_distance(v, $v) LIMIT 10 APPROXIMATE`. Both at once:
    /// `ORDER BY search::hybrid(body, $q, v, $v) DESC LIMIT 10`.
    ///
    /// You see only the rows that you may see. A result has at most 200 rows, and a member `cut` if there are more.
    #[tool(annotations(read_only_hint = true))]
    async fn query(&self, Parameters(asked): Parameters<Sql>, call: RequestContext<RoleServer>) -> CallToolResult {
        self.answer(call, async |database| asked.run(&*database, false).await).await
    }

    /// Finds the rows of a table that best match some words (BM25), that are nearest to a vector (cosine), or both.
    /// The best come first, each with its score and its `_source`. To filter or join too, use `query`.
    #[tool(annotations(read_only_hint = true))]
    async fn search(&self, Parameters(asked): Parameters<Search>, call: RequestContext<RoleServer>) -> CallToolResult {
        self.answer(call, async |database| asked.run(&*database).await).await
    }

    /// Gives every version of one record, oldest first: when it held in the world (`_valid_from`, `_valid_to`), when
    /// it was believed (`_system_from`, `_system_to`), and who wrote it from which source. An end of null is no end.
    #[tool(annotations(read_only_hint = true))]
    async fn history(
        &self,
        Parameters(asked): Parameters<History>,
        call: RequestContext<RoleServer>,
    ) -> CallToolResult {
        self.answer(call, async |database| asked.run(&*database).await).await
    }

    /// Runs one INSERT, UPSERT, UPDATE, DELETE or definition, and commits it. Give values in `params`. It returns
    /// `count` and `commit_id`, unless it has RETURNING. What a write replaces stays readable with `AS OF`. To correct
    /// the past, write `UPDATE t FOR PORTION OF VALID_TIME FROM x TO y SET …`. A topic's `READ`, `ACK` and `NACK` are
    /// writes too.
    #[tool(annotations(read_only_hint = false, destructive_hint = true))]
    async fn write(&self, Parameters(asked): Parameters<Sql>, call: RequestContext<RoleServer>) -> CallToolResult {
        self.answer(call, async |database| asked.run(&*database, true).await).await
    }
}

#[tool_handler]
impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("quire", env!("CARGO_PKG_VERSION")))
            .with_instructions(
                "Quire is a SQL database that keeps each row's history and source. Start with `describe`.",
            )
    }
}
