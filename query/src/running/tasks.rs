//! Keeps the tasks that DataFusion starts in their statement's trace.

use std::any::Any;

use datafusion::common::runtime::{JoinSetTracer, set_join_set_tracer};
use futures::FutureExt;
use futures::future::BoxFuture;
use quire_telemetry::Trace;

type Output = Box<dyn Any + Send>;

struct InTrace;

impl JoinSetTracer for InTrace {
    fn trace_future(&self, task: BoxFuture<'static, Output>) -> BoxFuture<'static, Output> {
        Trace::current().over(task).boxed()
    }

    fn trace_block(&self, work: Box<dyn FnOnce() -> Output + Send>) -> Box<dyn FnOnce() -> Output + Send> {
        work
    }
}

/// It holds for the whole process.
pub(crate) fn trace_tasks() {
    if Trace::is_on() {
        let _ = set_join_set_tracer(&InTrace);
    }
}
