//! The functions that Quire adds to DataFusion's, or puts in their place.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::{Result as Planned, ScalarValue};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use quire_model::convert::convert;
use quire_model::convert::text::{MICROS_PER_DAY, narrowest_decimal};
use quire_model::settings::postgres::SERVER_VERSION;
use quire_model::{Result, Type, refuse};

use super::checked::Checked;
use super::kernels::{self, ARRAY_OF, Kernel};
use crate::Scope;
use crate::errors::carried;

/// A cast to a type is a call of the function with this name and then the type's.
pub(super) const CAST_PREFIX: &str = "::";

pub(crate) const ANY_VECTOR: &str = "::vector";

/// The constants that a compiled rule is kept by. One that uses any other is compiled for each statement.
const OF_THE_CALLER: [&str; 6] =
    ["current_user", "user", "current_roles", "current_purpose", "user_attr", "user_attrs"];

pub(super) fn named(scope: &Scope, name: &str) -> Option<Arc<ScalarUDF>> {
    let text = |text: &str| ScalarValue::from(text);
    let value = match name {
        "now" | "current_timestamp" | "transaction_timestamp" | "statement_timestamp" => {
            ScalarValue::TimestampMicrosecond(Some(scope.now.0), Some("UTC".into()))
        }
        "localtimestamp" => ScalarValue::TimestampMicrosecond(Some(scope.now.0), None),
        "current_date" | "today" => ScalarValue::Date32(Some(scope.now.0.div_euclid(MICROS_PER_DAY) as i32)),
        "current_time" => ScalarValue::Time64Microsecond(Some(scope.now.0.rem_euclid(MICROS_PER_DAY))),
        "current_user" | "user" => text(scope.access.user.name.as_str()),
        "session_user" => text(&scope.login),
        "current_database" | "current_catalog" => text(&scope.settings.location.database),
        "current_schema" => text("public"),
        "version" => text(&format!("PostgreSQL {SERVER_VERSION}")),
        "last_commit_id" => ScalarValue::Int64(scope.last_commit.map(|commit| commit.0 as i64)),
        "current_roles" => texts(&scope.access.roles),
        "current_purpose" => ScalarValue::Utf8(scope.settings.purpose.clone()),
        "user_attr" => ScalarValue::Utf8(None),
        "user_attrs" => texts(&[]),
        _ if let Some(function) = crate::search::function(name) => {
            scope.notes.searches();
            return Some(function);
        }
        crate::embed::NAME => return Some(crate::embed::function(scope).into()),
        _ if let Some(function) = crate::postgres::function(scope, name) => return Some(function.into()),
        "gen_random_uuid" => return named(scope, "uuid"),
        "l2_distance" => return named(scope, "vector::euclidean"),
        "cosine_distance" => return named(scope, "vector::cosine_distance"),
        "inner_product" => return named(scope, "vector::dot"),
        "vector_dims" => return named(scope, "array_length"),
        _ => {
            if name == ARRAY_OF.name {
                scope.notes.needs_subqueries_by_row();
            }
            return written_function(name).or_else(|| scope.engine.state.scalar_functions().get(name).cloned());
        }
    };
    if OF_THE_CALLER.contains(&name) {
        scope.notes.used_the_caller()
    } else {
        scope.notes.used_the_moment()
    }
    let signature = match name {
        "user_attr" | "user_attrs" => Signature::any(1, Volatility::Stable),
        _ => Signature::nullary(Volatility::Stable),
    };
    Some(Arc::new(Constant { name: name.into(), value, signature }.into()))
}

/// Those that a rewritten syntax tree calls.
fn written_function(name: &str) -> Option<Arc<ScalarUDF>> {
    let function = match name.strip_prefix(CAST_PREFIX) {
        _ if name == ANY_VECTOR => Cast { name: name.into(), ..Cast::new(Type::List(Type::Float.into())) }.into(),
        Some(to) => Cast::function(Type::parse(to).ok()?),
        None => Kernel::named(name, &kernels::WRITTEN)?,
    };
    Some(function.into())
}

/// One of Quire's own that its name alone makes, as another reader has to.
pub(crate) fn own_function(name: &str) -> Option<Arc<ScalarUDF>> {
    let planned = Checked::named(name).map(ScalarUDF::from).or_else(|| super::fences::named(name));
    let planned = planned.or_else(|| Kernel::named(name, &kernels::PLANNED));
    let planned = planned.or_else(|| Kernel::named(name, &super::json::KERNELS)).map(Arc::new);
    planned.or_else(|| written_function(name)).or_else(|| crate::search::function(name))
}

/// The value of a text such as `now()` or `CURRENT_USER`, if that is all it says.
pub(crate) fn statement_value(scope: &Scope, text: &str) -> Option<ScalarValue> {
    let name = text.strip_suffix("()").unwrap_or(text);
    let is_word = name.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_');
    let function = is_word.then(|| named(scope, &name.to_lowercase()))??;
    let constant = function.inner().downcast_ref::<Constant>()?;
    constant.signature.type_signature.supports_zero_argument().then(|| constant.value.clone())
}

fn texts(values: &[String]) -> ScalarValue {
    let values: Vec<_> = values.iter().map(|value| ScalarValue::from(value.as_str())).collect();
    ScalarValue::List(ScalarValue::new_list_nullable(&values, &DataType::Utf8))
}

/// The value of a call of `user_attr` or `user_attrs`. Attributes are text, and so take the type of what they meet.
pub(super) fn attribute(scope: &Scope, call: &ScalarFunction) -> Result<Option<ScalarValue>> {
    let (function @ ("user_attr" | "user_attrs"), [name]) = (call.func.name(), call.args.as_slice()) else {
        return Ok(None);
    };
    let name = match name {
        Expr::Placeholder(_) => None,
        Expr::Literal(name, _) if name.try_as_str().is_some() => name.try_as_str().flatten(),
        _ => refuse!(NotSupported, "{function} takes the attribute's name as a literal or a parameter"),
    };
    let found = name.and_then(|name| scope.access.user.stored.attributes.get(name));
    Ok(Some(match (function, found.map_or(&[][..], |found| &found.values)) {
        ("user_attrs", values) => texts(values),
        (_, [value]) => ScalarValue::from(value.as_str()),
        _ => ScalarValue::Utf8(None),
    }))
}

/// A value of the statement's, such as its time or its user.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Constant {
    name: String,
    pub value: ScalarValue,
    signature: Signature,
}

impl ScalarUDFImpl for Constant {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Planned<DataType> {
        Ok(self.value.data_type())
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Planned<ColumnarValue> {
        Ok(ColumnarValue::Scalar(self.value.clone()))
    }
}

/// A cast, by the same rules as an insert.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cast {
    name: String,
    pub to: Type,
    /// What a refusal is to name.
    place: Option<String>,
    signature: Signature,
}

impl Cast {
    fn new(to: Type) -> Self {
        Self {
            name: format!("{CAST_PREFIX}{to}"),
            to,
            place: None,
            signature: Signature::any(1, Volatility::Immutable),
        }
    }

    fn function(to: Type) -> ScalarUDF {
        Self::new(to).into()
    }

    pub fn within(place: &str, value: Expr, to: Type) -> Expr {
        ScalarUDF::from(Self { place: Some(place.into()), ..Self::new(to) }).call(vec![value])
    }

    pub fn of(value: Expr, to: Type) -> Expr {
        Self::function(to).call(vec![value])
    }
}

impl ScalarUDFImpl for Cast {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Planned<DataType> {
        Ok(self.to.arrow())
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Planned<FieldRef> {
        Ok(Arc::new(self.to.arrow_field(&self.name, arguments.arg_fields.iter().any(|field| field.is_nullable()))))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Planned<ColumnarValue> {
        let in_place = |refusal| self.place.iter().fold(refusal, quire_model::Error::within);
        on_arrays(&call.args, |values| convert(&values[0].0, &self.to).map_err(in_place))
    }
}

/// Calls a kernel with each argument as an array, and whether that stands for one value. Scalars give a scalar.
pub(crate) fn on_arrays(
    arguments: &[ColumnarValue],
    kernel: impl FnOnce(&[(ArrayRef, bool)]) -> Result<ArrayRef>,
) -> Planned<ColumnarValue> {
    let arrays = arguments.iter().map(|argument| match argument {
        ColumnarValue::Array(values) => Ok((values.clone(), false)),
        ColumnarValue::Scalar(value) => Ok((value.to_array()?, true)),
    });
    let arrays = arrays.collect::<Planned<Vec<_>>>()?;
    let outcome = kernel(&arrays).map_err(carried)?;
    if arrays.iter().all(|(_, is_scalar)| *is_scalar) {
        return ScalarValue::try_from_array(&outcome, 0).map(ColumnarValue::Scalar);
    }
    Ok(ColumnarValue::Array(outcome))
}

/// The narrowest decimal type for a number, if that has only digits and perhaps a point, and loses none of them.
pub(super) fn exact_decimal(number: &str) -> Option<Type> {
    let digits = number.trim_start_matches('-').trim_start_matches('0').replacen('.', "", 1);
    (digits.len() <= 38 && digits.bytes().all(|byte| byte.is_ascii_digit())).then(|| narrowest_decimal([number]))
}
