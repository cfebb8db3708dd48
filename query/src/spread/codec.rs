//! A plan's scans and functions as bytes.
//!
//! The library sends a function as its name alone. So a header names those of Quire's own that the plan calls, and the
//! receiver registers them.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{Result as Planned, not_impl_err};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::{FunctionRegistry, SessionState, TaskContext};
use datafusion::logical_expr::{AggregateUDF, ScalarUDF};
use datafusion::physical_plan::{ExecutionPlan, displayable};
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use parking_lot::Mutex;
use prost::Message;
use quire_model::error;
use quire_proto::ScanShare;
use quire_store::Files;
use tonic::codegen::http::HeaderMap;

use crate::errors::carried;
use crate::plan::{Extreme, own_function};
use crate::scan::Source;

const FUNCTIONS: &str = "x-quire-functions";
const SEPARATOR: &str = "|";

pub(crate) struct Codec {
    pub files: Files,
    trial: Option<Trial>,
}

/// Sends no rows, and notes the functions.
struct Trial {
    known: TaskContext,
    /// By name, whether it is one of Quire's own.
    functions: Mutex<BTreeMap<String, bool>>,
}

impl Codec {
    pub(super) fn new(files: &Files) -> Self {
        Self { files: files.clone(), trial: None }
    }

    pub fn is_on_trial(&self) -> bool {
        self.trial.is_some()
    }

    /// The header for a plan, if a receiver would make the very same plan of its bytes.
    pub(super) fn functions_of(
        plan: &Arc<dyn ExecutionPlan>,
        state: &SessionState,
        files: &Files,
    ) -> Option<HeaderMap> {
        let trial = Trial { known: state.into(), functions: Mutex::default() };
        let codec = Self { trial: Some(trial), ..Self::new(files) };
        let stays = |cause: &dyn std::fmt::Display| tracing::debug!(%cause, "a query is not spread");
        let bytes =
            physical_plan_to_bytes_with_extension_codec(plan.clone(), &codec).inspect_err(|cause| stays(cause)).ok()?;
        let own = codec.trial?.functions.into_inner().into_iter().filter_map(|(name, is_own)| is_own.then_some(name));
        let header =
            HeaderMap::from_iter([(FUNCTIONS.parse().ok()?, Vec::from_iter(own).join(SEPARATOR).parse().ok()?)]);
        let mut state = state.clone();
        Self::register(&header, &mut state).ok()?;
        let copy = physical_plan_from_bytes_with_extension_codec(&bytes, &(&state).into(), &Self::new(files));
        let copy = copy.inspect_err(|cause| stays(cause)).ok()?;
        let [ours, theirs] = [plan, &copy].map(|plan| displayable(plan.as_ref()).indent(false).to_string());
        (ours == theirs).then_some(header).or_else(|| {
            stays(&format_args!("its copy differs:\n{ours}\n{theirs}"));
            None
        })
    }

    pub(super) fn register(headers: &HeaderMap, state: &mut SessionState) -> Planned<()> {
        let names = headers.get(FUNCTIONS).and_then(|names| names.to_str().ok()).unwrap_or_default();
        for name in names.split_terminator(SEPARATOR) {
            match (own_function(name), Extreme::named(name)) {
                (Some(function), _) => drop(state.register_udf(function)?),
                (_, Some(function)) => drop(state.register_udaf(function.into())?),
                _ => return not_impl_err!("this build has no function {name}"),
            }
        }
        Ok(())
    }

    /// `is_own` and `is_known` say which of the two functions that the name can stand for it is.
    fn note(&self, name: &str, is_own: bool, is_known: impl FnOnce(&TaskContext) -> bool) -> Planned<()> {
        let Some(Trial { known, functions }) = &self.trial else { return Ok(()) };
        let earlier = functions.lock().insert(name.into(), is_own);
        if (is_own || is_known(known)) && earlier != Some(!is_own) {
            return Ok(());
        }
        not_impl_err!("the name {name} does not tell another reader which function it is")
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_decode(
        &self,
        bytes: &[u8],
        _: &[Arc<dyn ExecutionPlan>],
        task: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Planned<Arc<dyn ExecutionPlan>> {
        let share = ScanShare::decode(Bytes::copy_from_slice(bytes))
            .map_err(|cause| error!(Protocol, "a peer's scan: {cause}"));
        Ok(DataSourceExec::from_data_source(
            share.and_then(|share| Source::unpack(share, task, self)).map_err(carried)?,
        ))
    }

    fn try_encode(
        &self,
        step: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Planned<()> {
        let Some(source) = Source::of(&step) else {
            return not_impl_err!("{} runs only where it is planned", step.name());
        };
        bytes.extend(source.pack(self).map_err(carried)?.encode_to_vec());
        Ok(())
    }

    fn try_encode_udf(&self, function: &ScalarUDF, _: &mut Vec<u8>) -> Planned<()> {
        let name = function.name();
        let is_known = |known: &TaskContext| known.udf(name).is_ok_and(|known| *known == *function);
        self.note(name, own_function(name).is_some_and(|own| *own == *function), is_known)
    }

    fn try_encode_udaf(&self, function: &AggregateUDF, _: &mut Vec<u8>) -> Planned<()> {
        let name = function.name();
        let is_known = |known: &TaskContext| known.udaf(name).is_ok_and(|known| *known == *function);
        self.note(name, Extreme::named(name).is_some_and(|own| own == *function), is_known)
    }
}

impl std::fmt::Debug for Codec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Quire's codec")
    }
}
