//! `quire.v1.Quire`, with health and reflection.

mod health;
mod values;
mod watch;

use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use quire_model::{Error, Result, error, limits};
use quire_proto::v1::quire_server::{Quire, QuireServer};
use quire_proto::v1::{self, ExecuteReply, ExecuteRequest, IngestReply, IngestRequest, WatchReply, WatchRequest};
use quire_reader::syntax::Fill;
use quire_reader::{Reader, Rows};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};

use crate::callers::{Visitor, load_schema, upload};
use crate::parameters;
use crate::status::{refusal, status};

pub(crate) const DOOR: &str = "grpc";
pub(crate) const PATH: &str = "/quire.v1.Quire/";
/// Of a request that needs no login.
const OPEN_MESSAGE_BYTES: usize = 16 << 10;
const MAX_WATCHES: usize = 1024;

type Replies<T> = Result<Response<BoxStream<'static, Result<T, Status>>>, Status>;

struct Service {
    watches: Arc<Semaphore>,
    stop: CancellationToken,
}

pub(crate) fn needs_no_login(path: &str) -> bool {
    path.starts_with("/grpc.health.") || path.starts_with("/grpc.reflection.")
}

pub(crate) fn add_to(routes: Routes, reader: Arc<Reader>, stop: CancellationToken) -> Result<Routes> {
    let health = health::server(reader, stop.clone());
    let service = Service { watches: Arc::new(Semaphore::new(MAX_WATCHES)), stop };
    let reflection = || {
        let own = tonic_reflection::server::Builder::configure().register_encoded_file_descriptor_set(v1::DESCRIPTORS);
        own.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let failed = |cause| error!(Internal, "the service cannot be described: {cause}");
    Ok(routes
        .add_service(QuireServer::new(service).max_decoding_message_size(limits::MESSAGE_BYTES))
        .add_service(health.max_decoding_message_size(OPEN_MESSAGE_BYTES))
        .add_service(reflection().build_v1().map_err(failed)?.max_decoding_message_size(OPEN_MESSAGE_BYTES))
        .add_service(reflection().build_v1alpha().map_err(failed)?.max_decoding_message_size(OPEN_MESSAGE_BYTES)))
}

fn visited<T>(mut request: Request<T>) -> Result<(Arc<Visitor>, T), Status> {
    let visitor =
        request.extensions_mut().remove().ok_or_else(|| status(error!(Internal, "the call has no caller")))?;
    Ok((visitor, request.into_inner()))
}

#[async_trait]
impl Quire for Service {
    type ExecuteStream = BoxStream<'static, Result<ExecuteReply, Status>>;
    type WatchStream = BoxStream<'static, Result<WatchReply, Status>>;

    async fn execute(&self, request: Request<ExecuteRequest>) -> Replies<ExecuteReply> {
        let (visitor, ExecuteRequest { sql, params, named_params }) = visited(request)?;
        let bind = |names: &[String]| match (params.is_empty(), named_params.is_empty()) {
            (_, true) => {
                parameters::check_count(names, params.len())?;
                parameters::row(params.iter().map(values::parameter))
            }
            (true, _) => {
                let given = parameters::by_name(names, |name| named_params.get(name))?;
                parameters::check_used(names, named_params.keys())?;
                parameters::row(given.into_iter().map(values::parameter))
            }
            _ => Err(error!(BadParameter, "give params or named_params, not both")),
        };
        let outcome = visitor.execute(visitor.request(&sql, bind).map_err(status)?).await.map_err(status)?;
        let mut columns = values::columns(outcome.rows.schema.fields());
        let mut batches = values::in_messages(outcome.rows.batches).map(|batch| values::rows(&batch?)).fuse();
        let first = batches.try_next().await.map_err(status)?.unwrap_or_default();
        let replies = stream::iter([Ok(first)])
            .chain(batches)
            .map_ok(move |rows| ExecuteReply { columns: std::mem::take(&mut columns), rows });
        Ok(Response::new(replies.map_err(status).boxed()))
    }

    async fn ingest(&self, request: Request<Streaming<IngestRequest>>) -> Result<Response<IngestReply>, Status> {
        let (visitor, mut messages) = visited(request)?;
        let IngestRequest { table, fields, upsert, rows } = messages.try_next().await?.unwrap_or_default();
        let statement = upload(Fill::appending(table, upsert));
        let table =
            visitor.reader.destination(&visitor.connection, &visitor.settings, &statement).await.map_err(status)?;
        let (schema, mut earlier) = (load_schema(table.as_deref(), &fields, values::undeclared), 0);
        let all = stream::iter([Ok(rows)]).chain(messages.map_ok(|message| message.rows).map_err(refusal));
        let some = all.map_ok(|rows| stream::iter(rows).chunks(values::BATCH_ROWS).map(Ok)).try_flatten();
        let batches = some.map({
            let schema = schema.clone();
            move |rows: Result<Vec<v1::Row>>| {
                let batch = values::batch(&schema, &rows?).map_err(|cause| cause.after_rows(earlier))?;
                earlier += batch.num_rows() as u64;
                Ok(batch)
            }
        });
        let written = visitor.upload(statement, Rows { schema, batches: batches.boxed() }).await;
        let (count, commit) = written.map_err(Error::located).map_err(status)?;
        Ok(Response::new(IngestReply { count: count as i64, commit_id: commit.unwrap_or(0) as i64 }))
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Replies<WatchReply> {
        let (visitor, request) = visited(request)?;
        let place = self.watches.clone().try_acquire_owned();
        let place = place.map_err(|_| status(error!(QueueFull, "a reader has at most {MAX_WATCHES} watches")))?;
        let replies = watch::replies(visitor, request, place).await.map_err(status)?;
        let stopped = stream::iter([Err(error!(Unavailable, "the node is stopping; resume the watch on another"))]);
        let replies = replies.take_until(self.stop.clone().cancelled_owned()).chain(stopped);
        Ok(Response::new(replies.map_err(status).boxed()))
    }
}
