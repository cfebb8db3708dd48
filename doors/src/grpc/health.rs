//! `grpc.health.v1.Health`, which needs no login. A watch keeps its socket open for as long as it lasts.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::BoxStream;
use quire_proto::v1::quire_server::SERVICE_NAME;
use quire_reader::Reader;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};
use tonic_health::server::{HealthReporter, HealthService};

use super::Replies;
use crate::port::Peer;

const REPORT_EVERY: Duration = Duration::from_millis(250);

pub(super) struct Service(HealthService);

pub(super) fn server(reader: Arc<Reader>, stop: CancellationToken) -> HealthServer<Service> {
    let reporter = HealthReporter::new();
    tokio::spawn(report(reporter.clone(), reader, stop));
    HealthServer::new(Service(HealthService::from_health_reporter(reporter)))
}

async fn report(reporter: HealthReporter, reader: Arc<Reader>, stop: CancellationToken) {
    let mut reported = None;
    loop {
        let serves = reader.has_lease() && !stop.is_cancelled();
        for name in ["", SERVICE_NAME].into_iter().filter(|_| reported != Some(serves)) {
            reporter
                .set_service_status(name, if serves { ServingStatus::Serving } else { ServingStatus::NotServing })
                .await;
        }
        if stop.is_cancelled() {
            return;
        }
        reported = Some(serves);
        stop.run_until_cancelled(tokio::time::sleep(REPORT_EVERY)).await;
    }
}

#[async_trait]
impl Health for Service {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(&self, request: Request<HealthCheckRequest>) -> Result<Response<HealthCheckResponse>, Status> {
        self.0.check(request).await
    }

    async fn watch(&self, request: Request<HealthCheckRequest>) -> Replies<HealthCheckResponse> {
        let hold = Peer::of(request.extensions()).stay.hold();
        let changes = self.0.watch(request).await?.into_inner();
        let held = changes.inspect(move |_| {
            let _kept = &hold;
        });
        Ok(Response::new(held.boxed()))
    }
}
