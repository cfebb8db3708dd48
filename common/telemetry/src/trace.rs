//! Where in a trace some work is. Work that is not sampled makes no spans, and pays for little more than that decision.

use std::collections::HashMap;
use std::sync::OnceLock;

use futures::future::Either;
use futures::stream::{self, BoxStream, StreamExt};
use opentelemetry::context::{FutureExt, WithContext};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanBuilder, SpanKind, Status, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue, Value};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracer;
use quire_model::Code;
use tracing::instrument::{Instrument, Instrumented};

pub const TRACEPARENT: &str = "traceparent";
pub(crate) static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// A span ends when the last copy of its `Trace` is dropped, unless it was ended before.
#[derive(Clone, Default)]
pub struct Trace(Option<Context>);

impl Trace {
    pub fn is_on() -> bool {
        TRACER.get().is_some()
    }

    /// That of the nearest [`Trace::over`].
    pub fn current() -> Self {
        Self(Self::is_on().then(Context::current).filter(Context::has_active_span))
    }

    /// Another process's. A malformed one counts as none.
    pub fn continuing(traceparent: &str) -> Self {
        let headers = || HashMap::from([(TRACEPARENT.to_owned(), traceparent.to_owned())]);
        let extract = || TraceContextPropagator::new().extract_with_context(&Context::new(), &headers());
        Self((Self::is_on() && !traceparent.is_empty()).then(extract).filter(Context::has_active_span))
    }

    /// For another process.
    pub fn traceparent(&self) -> Option<String> {
        let (context, mut headers) = (self.sampled()?, HashMap::new());
        TraceContextPropagator::new().inject_context(context, &mut headers);
        headers.remove(TRACEPARENT)
    }

    /// A client's statement. It continues the call's trace, or that of a `/*traceparent='…'*/` in its text, or starts one.
    pub fn of_statement(text: &str) -> Self {
        if !Self::is_on() {
            return Self(None);
        }
        let commented = || {
            let (_, comment) = text.trim_end_matches([';', ' ', '\n']).strip_suffix("*/")?.rsplit_once("/*")?;
            Self::continuing(comment.split_once("traceparent='")?.1.split_once('\'')?.0).0
        };
        let parent = Self::current().0.or_else(commented).unwrap_or_default();
        Self::start(SpanBuilder::from_name("statement").with_kind(SpanKind::Server), &parent)
    }

    fn start(span: SpanBuilder, parent: &Context) -> Self {
        let span = TRACER.get().map(|tracer| tracer.build_with_context(span, parent));
        Self(span.filter(Span::is_recording).map(|span| Context::new().with_span(span)))
    }

    fn sampled(&self) -> Option<&Context> {
        self.0.as_ref().filter(|context| context.span().span_context().is_sampled())
    }

    pub fn is_sampled(&self) -> bool {
        self.sampled().is_some()
    }

    /// A part of this work.
    pub fn step(&self, name: &str) -> Self {
        self.sampled().map_or(Self(None), |parent| Self::start(SpanBuilder::from_name(name.to_owned()), parent))
    }

    pub fn tell<V: Into<Value>>(&self, name: &'static str, value: impl FnOnce() -> V) {
        if let Some(context) = &self.0 {
            context.span().set_attribute(KeyValue::new(name, value()));
        }
    }

    /// A refusal's message may quote a value, so only its code is told.
    pub fn end(&self, refusal: Option<Code>) {
        let Some(span) = self.0.as_ref().map(Context::span) else { return };
        if let Some(code) = refusal {
            span.set_attribute(KeyValue::new("db.response.status_code", code.sqlstate()));
            span.set_status(Status::error(code.sqlstate()));
        }
        span.end();
    }

    /// What gives the log's lines the trace's id.
    fn in_log(context: &Context) -> tracing::Span {
        tracing::error_span!(parent: None, "trace", trace_id = %context.span().span_context().trace_id())
    }

    /// The same work, during which this is the current trace.
    pub fn over<F: Future>(&self, work: F) -> Either<F, Instrumented<WithContext<F>>> {
        match &self.0 {
            None => Either::Left(work),
            Some(context) => Either::Right(work.with_context(context.clone()).instrument(Self::in_log(context))),
        }
    }

    pub fn over_stream<T: 'static>(&self, mut items: BoxStream<'static, T>) -> BoxStream<'static, T> {
        if self.0.is_none() {
            return items;
        }
        let trace = self.clone();
        stream::poll_fn(move |task| trace.during(|| items.poll_next_unpin(task))).boxed()
    }

    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        let _current = self.0.as_ref().map(|context| (context.clone().attach(), Self::in_log(context).entered()));
        work()
    }
}
