//! Sends spans over OTLP, as the `OTEL_*` variables say. They wait in a bounded queue, and are dropped when it is full.

use std::time::Duration;

use opentelemetry::trace::TracerProvider;
use opentelemetry::{Key, KeyValue, Value};
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;
use quire_model::threads::blocking;
use quire_model::{Result, error, refuse};
use tokio::runtime::Handle;
use tonic::transport::ClientTlsConfig;

use crate::trace::TRACER;

const SENT_WITHIN: Duration = Duration::from_secs(10);
const LAST_SENT_WITHIN: Duration = Duration::from_secs(1);
const SAMPLERS: [&str; 3] = ["always_on", "always_off", "traceidratio"];

pub struct Export(SdkTracerProvider);

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The variable for traces, or else that for all signals.
fn of_exporter(setting: &str) -> Option<(String, String)> {
    let names = ["TRACES_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{setting}"));
    names.into_iter().find_map(|name| variable(&name).map(|value| (name, value)))
}

/// The library would go on with every trace sampled.
fn check_sampler() -> Result<()> {
    let is_known = |name: &String| SAMPLERS.contains(&name.strip_prefix("parentbased_").unwrap_or(name));
    if !variable("OTEL_TRACES_SAMPLER").as_ref().is_none_or(is_known) {
        refuse!(BadParameter, "OTEL_TRACES_SAMPLER is one of {}, alone or after parentbased_", SAMPLERS.join(", "));
    }
    let is_share = |text: String| text.parse().is_ok_and(|share: f64| (0.0..=1.0).contains(&share));
    if !variable("OTEL_TRACES_SAMPLER_ARG").is_none_or(is_share) {
        refuse!(BadParameter, "OTEL_TRACES_SAMPLER_ARG is a number from 0 to 1");
    }
    Ok(())
}

impl Export {
    /// `None` unless the variables ask for traces. It is called once, within the runtime.
    pub fn start(node: &str) -> Result<Option<Self>> {
        let is_wanted = match variable("OTEL_TRACES_EXPORTER").as_deref() {
            None => of_exporter("ENDPOINT").is_some(),
            Some("otlp") => true,
            Some("none") => false,
            Some(_) => refuse!(BadParameter, "OTEL_TRACES_EXPORTER is otlp or none"),
        };
        if !is_wanted || variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return Ok(None);
        }
        check_sampler()?;
        let is_secure = of_exporter("ENDPOINT").is_some_and(|(_, url)| url.starts_with("https:"));
        let exporter = match of_exporter("PROTOCOL") {
            Some((_, protocol)) if protocol == "grpc" && is_secure => {
                SpanExporter::builder().with_tonic().with_tls_config(ClientTlsConfig::new().with_native_roots()).build()
            }
            Some((_, protocol)) if protocol == "grpc" => SpanExporter::builder().with_tonic().build(),
            Some((name, protocol)) if protocol != "http/protobuf" => {
                refuse!(BadParameter, "{name} is grpc or http/protobuf")
            }
            _ => SpanExporter::builder().with_http().with_http_client(Http::new()?).build(),
        };
        let exporter =
            exporter.map_err(|cause| error!(BadParameter, "OTEL_EXPORTER_OTLP_* cannot be used: {cause}"))?;
        let provider = SdkTracerProvider::builder().with_resource(resource(node)).with_batch_exporter(exporter).build();
        TRACER.get_or_init(|| provider.tracer("quire"));
        Ok(Some(Self(provider)))
    }

    /// Sends what is left, unless the collector is slow to take it.
    pub async fn finish(self) {
        let _ = blocking(move || Ok(self.0.shutdown_with_timeout(LAST_SENT_WITHIN))).await;
    }
}

fn resource(node: &str) -> Resource {
    let given = Resource::builder().build();
    let own =
        [("service.name", "quire"), ("service.version", env!("CARGO_PKG_VERSION")), ("service.instance.id", node)];
    let is_unset = |value: Value| value.as_str().starts_with("unknown_service");
    let lacking = own.into_iter().filter(|(name, _)| given.get(&Key::from_static_str(name)).is_none_or(is_unset));
    Resource::builder().with_attributes(lacking.map(|(name, value)| KeyValue::new(name, value.to_owned()))).build()
}

/// The library exports from a thread of its own, which has no runtime.
#[derive(Debug)]
struct Http(reqwest::Client, Handle);

impl Http {
    fn new() -> Result<Self> {
        let given = of_exporter("TIMEOUT").and_then(|(_, millis)| millis.parse().ok().map(Duration::from_millis));
        let client = reqwest::Client::builder().timeout(given.unwrap_or(SENT_WITHIN)).build();
        Ok(Self(client.map_err(|cause| error!(Io, "traces cannot be sent: {cause}"))?, Handle::current()))
    }
}

#[async_trait::async_trait]
impl HttpClient for Http {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (client, request) = (self.0.clone(), reqwest::Request::try_from(request)?);
        let status = self.1.spawn(async move { client.execute(request).await.map(|reply| reply.status()) }).await??;
        Ok(Response::builder().status(status).body(Bytes::new())?)
    }
}
