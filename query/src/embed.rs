//! A node's loaded models, and `vector::embed`.
//!
//! A model is slow, and may be far away, so nothing waits for one inside a plain function. Before a plan runs, each call
//! on one text becomes its value, and each call on a column becomes a step that waits as any read does.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringViewArray, new_null_array};
use arrow::datatypes::{DataType, FieldRef, Schema};
use async_trait::async_trait;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result as Planned, ScalarValue};
use datafusion::logical_expr::async_udf::{AsyncScalarUDF, AsyncScalarUDFImpl};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility, lit,
};
use parking_lot::Mutex;
use quire_embed::{Embedder, Endpoint, Local, Pace};
use quire_model::convert::{convert, is_text};
use quire_model::derived::Model;
use quire_model::names::shown;
use quire_model::threads::blocking;
use quire_model::{Result, Type, error, ipc, refuse};
use quire_proto::model::Place;
use quire_store::models;
use tokio::sync::OnceCell;

use crate::errors::{Refused, carried};
use crate::plan::{Formula, has_subquery};
use crate::{Engine, Reservation, Scope};

pub(crate) const NAME: &str = "vector::embed";

/// With the memory that it holds.
type Loaded = Arc<OnceCell<(Embedder, Reservation)>>;

/// Each is loaded when it is first needed, and stays until it is dropped or replaced.
#[derive(Default)]
pub(crate) struct Models(Mutex<Vec<(quire_proto::Model, Loaded)>>);

impl Engine {
    /// Frees the models that the catalog no longer has.
    pub fn forget_models(&self) {
        let catalog = self.governance.lease.catalog();
        self.models.0.lock().retain(|(known, _)| catalog.all_models().any(|model| model.stored == *known));
    }

    async fn load(&self, model: &Model) -> Result<(Embedder, Reservation)> {
        let memory = self.reserve("a model", model.file().map_or(0, |file| file.bytes as usize))?;
        let embedder = match &model.stored.place {
            Some(Place::Files(file)) => {
                let _read = self.reserve("a model's file", file.bytes as usize)?;
                let files = models::get(&self.files, file).await?;
                Embedder::Local(blocking(move || Local::new(&files)).await?.into())
            }
            Some(Place::Endpoint(settings)) => {
                let key = settings.sealed_key.as_ref().map(|key| self.governance.sealer.open(key)).transpose()?;
                Embedder::Endpoint(Endpoint::new(&model.stored.url, settings.clone(), key)?.into())
            }
            None => refuse!(NotSupported, "the catalog is newer than this build"),
        };
        Ok((embedder, memory))
    }

    pub(crate) async fn embed(&self, model: &Model, texts: &StringViewArray, pace: Pace) -> Result<ArrayRef> {
        let dimensions = model.stored.dimensions as u16;
        if texts.null_count() == texts.len() {
            return Ok(new_null_array(&Type::Vector(dimensions).arrow(), texts.len()));
        }
        let texts = &StringViewArray::from_iter(texts.iter().map(|text| text.map(|text| model.cut(text))));
        self.forget_models();
        let loaded = {
            let mut all = self.models.0.lock();
            let known = all.iter().find(|(known, _)| *known == model.stored).map(|(_, loaded)| loaded.clone());
            known.unwrap_or_else(|| all.push_mut((model.stored.clone(), Loaded::default())).1.clone())
        };
        let embedded =
            async { loaded.get_or_try_init(|| self.load(model)).await?.0.embed(texts, dimensions, pace).await };
        // Boxed, since the type of an HTTP call is nested too deeply for its callers to hold.
        futures::FutureExt::boxed(embedded)
            .await
            .map_err(|cause| cause.within(format_args!("model {}", shown(&model.name))))
    }
}

impl Scope {
    pub(crate) fn model_with(&self, id: u64) -> Result<&Arc<Model>> {
        let found = self.catalog.models(self.database).find(|model| model.id == id);
        found.ok_or_else(|| error!(Damaged, "the model of an embedded field is missing"))
    }
}

#[derive(Clone)]
struct Embed {
    scope: Arc<Scope>,
    signature: Signature,
}

/// It is volatile, so that nothing tries to fold it.
pub(crate) fn function(scope: &Scope) -> ScalarUDF {
    scope.notes.embeds();
    Embed { scope: Arc::new(scope.clone()), signature: Signature::any(2, Volatility::Volatile) }.into()
}

impl Embed {
    fn of(expr: &Expr) -> Option<(&Self, &[Expr])> {
        let Expr::ScalarFunction(call) = expr else { return None };
        Some((call.func.inner().downcast_ref()?, &call.args))
    }

    fn model(&self, name: Option<&ScalarValue>) -> Result<&Arc<Model>> {
        let name = name.and_then(|name| name.try_as_str()?);
        let name =
            name.ok_or_else(|| error!(BadParameter, "{NAME} takes the model's name first, written in quotes"))?;
        self.scope.catalog.model(self.scope.database, name)
    }

    async fn vectors(&self, name: Option<&ScalarValue>, texts: &ArrayRef) -> Result<ArrayRef> {
        self.scope.engine.embed(self.model(name)?, convert(texts, &Type::String)?.as_string_view(), Pace::Full).await
    }
}

impl ScalarUDFImpl for Embed {
    fn name(&self) -> &str {
        NAME
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Planned<DataType> {
        Err(carried(error!(Internal, "the type of {NAME} depends on its model")))
    }

    fn return_field_from_args(&self, given: ReturnFieldArgs) -> Planned<FieldRef> {
        let model = self.model(given.scalar_arguments.first().copied().flatten()).map_err(carried)?;
        if given.arg_fields.last().is_some_and(|text| !is_text(text.data_type()) && !text.data_type().is_null()) {
            return Err(carried(error!(TypeMismatch, "{NAME} takes a text after the model's name")));
        }
        Ok(Type::Vector(model.stored.dimensions as u16).arrow_field(NAME, true).into())
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Planned<ColumnarValue> {
        Err(carried(error!(
            NotSupported,
            "{NAME} belongs in a query or a write; for a field, write DEFINE FIELD … EMBED"
        )))
    }
}

#[async_trait]
impl AsyncScalarUDFImpl for Embed {
    async fn invoke_async_with_args(&self, call: ScalarFunctionArgs) -> Planned<ColumnarValue> {
        let name = if let ColumnarValue::Scalar(name) = &call.args[0] { Some(name) } else { None };
        self.vectors(name, &call.args[1].to_array(call.number_rows)?).await.map(ColumnarValue::Array).map_err(carried)
    }
}

pub(crate) async fn settle(scope: &Scope, plan: LogicalPlan) -> Result<LogicalPlan> {
    let is_constant =
        |text: &Expr| !text.any_column_refs() && !text.contains_outer() && !has_subquery(text) && !text.is_volatile();
    let (mut constants, mut values) = (Vec::new(), HashMap::new());
    let mut gather = |expr: &Expr| {
        constants.extend(Embed::of(expr).filter(|(_, given)| given.iter().all(is_constant)).map(|_| expr.clone()));
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(|step| step.apply_expressions(|expr| expr.apply(&mut gather))).refused()?;
    for call in &constants {
        if let Some((embed, [name, text])) = Embed::of(call).filter(|_| !values.contains_key(call)) {
            let one_row = ipc::batch(Arc::new(Schema::empty()), Vec::new(), 1)?;
            let text = Formula::over(&scope.engine, text.clone(), &[])?.evaluate(&one_row)?;
            values.insert(
                call,
                ScalarValue::try_from_array(&embed.vectors(name.as_literal(), &text).await?, 0).refused()?,
            );
        }
    }
    let settled = |expr: Expr| {
        Ok(match (values.get(&expr), Embed::of(&expr)) {
            (Some(vector), _) => Transformed::yes(lit(vector.clone())),
            (_, Some((embed, given))) => {
                Transformed::yes(AsyncScalarUDF::new(Arc::new(embed.clone())).into_scalar_udf().call(given.into()))
            }
            _ => Transformed::no(expr),
        })
    };
    let in_step = |step: LogicalPlan| {
        let names = NamePreserver::new(&step);
        step.map_expressions(|expr| {
            let name = names.save(&expr);
            Ok(expr.transform_up(settled)?.update_data(|expr| name.restore(expr)))
        })
    };
    Ok(plan.transform_up_with_subqueries(in_step).refused()?.data)
}

impl std::fmt::Debug for Embed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(NAME)
    }
}

/// The calls of one statement share a catalog.
impl PartialEq for Embed {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Embed {}

impl Hash for Embed {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}
