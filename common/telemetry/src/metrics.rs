//! What `/metrics` shows. Events are counted here as they happen; the roles are asked for their state at each scrape.
//!
//! A label's values are `&'static str`, which is what keeps them bounded.

use std::sync::LazyLock;
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry, TextEncoder, register,
};
use quire_model::Code;

pub const CONTENT_TYPE: &str = prometheus::TEXT_FORMAT;
const SECONDS: [f64; 14] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0];

struct Events {
    requests: IntCounterVec,
    errors: IntCounterVec,
    request_seconds: HistogramVec,
    commit_seconds: Histogram,
    fsync_seconds: Histogram,
    store_calls: IntCounterVec,
    store_seconds: HistogramVec,
}

static EVENTS: LazyLock<Option<Events>> = LazyLock::new(|| Events::new().ok());

fn named(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("quire")
}

fn registered<C: Collector + Clone + 'static>(made: prometheus::Result<C>) -> prometheus::Result<C> {
    made.and_then(|made| register(Box::new(made.clone())).map(|()| made))
}

impl Events {
    fn new() -> prometheus::Result<Self> {
        let counts = |name, help, labels: &[&str]| registered(IntCounterVec::new(named(name, help), labels));
        let seconds = |name, help| HistogramOpts::from(named(name, help)).buckets(SECONDS.into());
        let times = |name, help| registered(Histogram::with_opts(seconds(name, help)));
        let times_by = |name, help, label| registered(HistogramVec::new(seconds(name, help), &[label]));
        Ok(Self {
            requests: counts("requests_total", "Statements and failed logins.", &["door"])?,
            errors: counts("errors_total", "Requests that were refused or failed.", &["door", "sqlstate"])?,
            request_seconds: times_by("request_seconds", "From a request's start to its last row.", "door")?,
            commit_seconds: times("commit_seconds", "From a commit's arrival at its writer to the answer.")?,
            fsync_seconds: times("fsync_seconds", "Writing and syncing one frame of a branch's WAL.")?,
            store_calls: counts("store_calls_total", "Calls to the object store.", &["operation", "outcome"])?,
            store_seconds: times_by("store_seconds", "A call to the object store, with its retries.", "operation")?,
        })
    }
}

pub fn request(door: &'static str, took: Duration, refusal: Option<Code>) {
    let Some(events) = &*EVENTS else { return };
    events.requests.with_label_values(&[door]).inc();
    events.request_seconds.with_label_values(&[door]).observe(took.as_secs_f64());
    refusal.iter().for_each(|code| events.errors.with_label_values(&[door, code.sqlstate()]).inc());
}

pub fn commit(took: Duration) {
    EVENTS.iter().for_each(|events| events.commit_seconds.observe(took.as_secs_f64()));
}

pub fn fsync(took: Duration) {
    EVENTS.iter().for_each(|events| events.fsync_seconds.observe(took.as_secs_f64()));
}

pub fn store_call(operation: &'static str, took: Duration, has_failed: bool) {
    let Some(events) = &*EVENTS else { return };
    events.store_calls.with_label_values(&[operation, if has_failed { "error" } else { "ok" }]).inc();
    events.store_seconds.with_label_values(&[operation]).observe(took.as_secs_f64());
}

/// The state of a node at one scrape.
#[derive(Default)]
pub struct Readings(Registry);

impl Readings {
    fn add<C: Collector + 'static>(&self, made: prometheus::Result<C>, fill: impl FnOnce(&C)) {
        if let Err(cause) = made.inspect(fill).and_then(|made| self.0.register(Box::new(made))) {
            tracing::warn!(%cause, "a metric is left out");
        }
    }

    pub fn gauge(&self, name: &'static str, help: &'static str, value: u64) {
        self.add(GaugeVec::new(named(name, help), &[]), |gauge| gauge.with_label_values(&[""; 0]).set(value as f64));
    }

    pub fn gauges(&self, name: &'static str, help: &'static str, label: &'static str, values: &[(&'static str, u64)]) {
        let fill = |gauges: &GaugeVec| {
            values.iter().for_each(|(of, value)| gauges.with_label_values(&[of]).set(*value as f64))
        };
        self.add(GaugeVec::new(named(name, help), &[label]), fill);
    }

    pub fn counts(&self, name: &'static str, help: &'static str, label: &'static str, values: &[(&'static str, u64)]) {
        let fill = |counts: &IntCounterVec| {
            values.iter().for_each(|(of, value)| counts.with_label_values(&[of]).inc_by(*value))
        };
        self.add(IntCounterVec::new(named(name, help), &[label]), fill);
    }

    /// With the events, in Prometheus's text format.
    pub fn text(&self) -> String {
        LazyLock::force(&EVENTS);
        TextEncoder.encode_to_string(&[prometheus::gather(), self.0.gather()].concat()).unwrap_or_default()
    }
}
