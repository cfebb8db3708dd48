//! Runs the stages that other readers send, and reaches those readers.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::Result as Planned;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{
    ChannelResolver, DistributedExt, Worker, WorkerChannel, WorkerPlanRewriteEvent, WorkerPlanRewriteEventResponse,
    WorkerQueryContext,
};
use futures::FutureExt;
use futures::future::BoxFuture;
use http_body_util::BodyExt;
use quire_model::{Result, error};
use quire_store::Files;
use tonic::body::Body;
use tonic::codegen::http::{Request, Response};
use tower::ServiceExt;
use url::Url;

use super::Codec;
use super::stage::{Ends, stand_in};
use crate::Engine;
use crate::errors::carried;
use crate::running::{Share, floor_bytes, spilling};

/// Opens the way to the reader of that name.
pub type Dial = Arc<dyn Fn(String) -> BoxFuture<'static, Result<BoxCloneSyncChannel>> + Send + Sync>;

/// The node's readers, this one included.
#[derive(Clone)]
pub struct Cluster {
    pub readers: Arc<dyn quire_proto::Reader>,
    pub dial: Dial,
}

/// In a scheme that has no usual port, and so keeps the name as it is.
pub(super) fn url(reader: &str) -> Result<Url> {
    Url::parse(&format!("quire://{reader}")).map_err(|cause| error!(Internal, "reader {reader} has no URL: {cause}"))
}

impl Cluster {
    pub(super) fn connect(&self, builder: &mut SessionStateBuilder, files: &Files) {
        builder.set_distributed_channel_resolver(self.clone());
        builder.set_distributed_user_codec(Codec::new(files));
    }
}

#[async_trait]
impl ChannelResolver for Cluster {
    async fn get_worker_client_for_url(&self, url: &Url) -> Planned<Box<dyn WorkerChannel>> {
        (self.dial)(url.authority().into()).await.map(create_worker_client).map_err(carried)
    }
}

/// A stage waits in no line for memory: its query has a place on another reader, which could be waiting for this one.
pub(crate) fn worker(own: &SessionState, cluster: &Cluster, files: &Files) -> (Worker, Ends) {
    let (runtime, execution) = (own.runtime_env().clone(), own.config_options().execution.clone());
    let (cluster, files, ends) = (cluster.clone(), files.clone(), Ends::default());
    let known = ends.clone();
    let state = move |WorkerQueryContext { builder, headers }| {
        let mut builder = builder.with_runtime_env(Share::new(files.budget.claim()).within(&runtime));
        builder.config().get_or_insert_default().options_mut().execution = execution.clone();
        cluster.connect(&mut builder, &files);
        let (end, broadcast_bytes) = (known.of(&headers)?, floor_bytes(&files.budget));
        let rewrite = move |event: WorkerPlanRewriteEvent| {
            stand_in(spilling(event.plan)?, &end, broadcast_bytes).map(WorkerPlanRewriteEventResponse::new)
        };
        let mut state = builder.with_distributed_worker_plan_rewrite_handler(rewrite).build();
        datafusion_functions_json::register_all(&mut state)?;
        Codec::register(&headers, &mut state).map(|()| state)
    };
    (Worker::from_session_builder(move |query| std::future::ready(state(query))), ends)
}

impl Engine {
    /// What answers other readers' requests. Their secret has been checked.
    pub fn worker_service(&self) -> impl Fn(Request<Body>) -> BoxFuture<'static, Response<Body>> + Send + Sync + use<> {
        let (server, ends) = (self.worker.0.clone().into_worker_server(), self.worker.1.clone());
        move |mut request| {
            // The request that brings a plan stays open for as long as its query runs.
            let stages = ends.open(request.headers_mut());
            let request = request.map(|body| {
                Body::new(body.map_frame(move |frame| {
                    let _open = &stages;
                    frame
                }))
            });
            server.clone().oneshot(request).map(|Ok(response)| response).boxed()
        }
    }
}
