//! The tools' arguments, and the statements that they become. A name is always quoted, and a value is a parameter.

use arrow::array::AsArray;
use arrow::datatypes::FieldRef;
use futures::TryStreamExt;
use quire_model::names::{quoted, shown};
use quire_model::{Result, Type, refuse};
use quire_reader::Rows;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Database;

const NO_PARAMETERS: &str = "null";
const USUAL_LIMIT: u32 = 10;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Describe {
    table: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Sql {
    /// One statement.
    sql: String,
    /// The parameters' values: a list for `$1`, or an object for `$name`. Give a decimal of more than 15 digits as a
    /// string, since a number with a fraction is read as a float.
    params: Option<Given>,
}

#[derive(Deserialize, JsonSchema, serde::Serialize)]
#[serde(untagged)]
#[schemars(inline)]
enum Given {
    ByPosition(Vec<Value>),
    ByName(serde_json::Map<String, Value>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Search {
    table: String,
    /// Words, of which a row needs at least one. Two in double quotes are a phrase.
    query: Option<String>,
    /// The text field, unless the table has just one, or just one with a SEARCH index.
    field: Option<String>,
    /// An embedding from the model that the table's vectors come from.
    vector: Option<Vec<f64>>,
    /// The vector field, unless the table has just one.
    vector_field: Option<String>,
    /// How many rows; 10 by default.
    limit: Option<u32>,
    /// Searches the table as it was at this time, such as `2024-03-25 14:30`.
    as_of: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct History {
    table: String,
    /// The value of the record's key. For a key of several fields, an object of their names and values.
    key: Value,
}

impl Describe {
    pub async fn run(self, database: &dyn Database) -> Result<Rows> {
        let sql = self.table.map_or("INFO FOR DATABASE".into(), |table| format!("INFO FOR TABLE {}", quoted(&table)));
        database.run(&sql, NO_PARAMETERS, false).await
    }
}

impl Sql {
    pub async fn run(self, database: &dyn Database, may_write: bool) -> Result<Rows> {
        database.run(&self.sql, &json!(self.params).to_string(), may_write).await
    }
}

/// How `INFO` defines the table's parts of one kind.
async fn definitions(database: &dyn Database, table: &str, kind: &str) -> Result<Vec<String>> {
    let (mut batches, mut found) = (Describe { table: Some(table.into()) }.run(database).await?.batches, Vec::new());
    while let Some(batch) = batches.try_next().await? {
        let parts = batch["kind"].as_string::<i32>().iter().zip(batch["definition"].as_string::<i32>());
        found.extend(parts.filter(|(own, _)| *own == Some(kind)).filter_map(|(_, text)| text.map(str::to_owned)));
    }
    Ok(found)
}

/// The field that is named, or else the only one that there is.
fn chosen(argument: &str, named: Option<String>, choices: Vec<&String>) -> Result<String> {
    match (named, choices.as_slice()) {
        (Some(name), _) => Ok(quoted(&name)),
        (None, [only]) => Ok(quoted(only)),
        (None, all) => {
            let names = Vec::from_iter(all.iter().map(|name| shown(name)));
            refuse!(BadParameter, "give {argument}: the table has {} such fields: {}", names.len(), names.join(", "))
        }
    }
}

impl Search {
    pub async fn run(self, database: &dyn Database) -> Result<Rows> {
        let table = quoted(&self.table);
        let Rows { schema, batches } =
            database.run(&format!("SELECT * FROM {table} LIMIT 0"), NO_PARAMETERS, false).await?;
        batches.try_collect::<Vec<_>>().await?;
        let is_vector = |field: &&FieldRef| matches!(Type::of(field), Ok(Type::Vector(_)));
        let indexes = definitions(database, &self.table, "index").await?;
        let texts =
            schema.fields().iter().filter(|field| Type::of(field) == Ok(Type::String)).map(|field| field.name());
        let (indexed, plain): (Vec<_>, _) =
            texts.partition(|name| indexes.contains(&format!("FIELDS ({}) SEARCH", quoted(name))));
        let text = || chosen("field", self.field, if indexed.is_empty() { plain } else { indexed });
        let vectors = schema.fields().iter().filter(is_vector).map(|field| field.name());
        let vector = || chosen("vector_field", self.vector_field, vectors.collect());
        let (score, condition, order, precision) = match (&self.query, &self.vector) {
            (Some(_), None) => {
                let text = text()?;
                (format!("search::score({text}, $query)"), format!("WHERE {text} MATCHES ANY $query"), "DESC", "")
            }
            (None, Some(_)) => {
                (format!("vector::cosine_distance({}, $vector)", vector()?), String::new(), "", "APPROXIMATE")
            }
            (Some(_), Some(_)) => (
                format!("search::hybrid({}, $query, {}, $vector)", text()?, vector()?),
                String::new(),
                "DESC",
                "APPROXIMATE",
            ),
            (None, None) => refuse!(BadParameter, "give query, vector, or both"),
        };
        let shown = Vec::from_iter(
            schema.fields().iter().filter(|field| !is_vector(field)).map(|field| quoted(field.name()) + ", "),
        );
        let sql = format!(
            "SELECT {score} AS {}, {}_source FROM {table} {condition} ORDER BY 1 {order} LIMIT {} {precision} {}",
            if self.query.is_some() { "_score" } else { "_distance" },
            shown.concat(),
            self.limit.unwrap_or(USUAL_LIMIT),
            if self.as_of.is_some() { "AS OF $as_of" } else { "" }
        );
        let all = [("query", json!(self.query)), ("vector", json!(self.vector)), ("as_of", json!(self.as_of))];
        let given = Value::from_iter(all.into_iter().filter(|(_, value)| !value.is_null()));
        database.run(&sql, &given.to_string(), false).await
    }
}

impl History {
    pub async fn run(self, database: &dyn Database) -> Result<Rows> {
        let (fields, values): (Vec<_>, Vec<_>) = match self.key {
            Value::Object(named) if !named.is_empty() => {
                named.into_iter().map(|(name, value)| (quoted(&name), value)).unzip()
            }
            given => {
                let key = definitions(database, &self.table, "key").await?.concat();
                let fields = key.strip_prefix("PRIMARY KEY (").and_then(|rest| rest.strip_suffix(')'));
                let is_topic = key.is_empty() && definitions(database, &self.table, "view").await?.is_empty();
                let fields = fields.or(is_topic.then_some(quire_model::Field::OFFSET));
                let Some(field) = fields.filter(|fields| !fields.contains("\", \"")) else {
                    refuse!(
                        BadParameter,
                        "give key as an object of field names and values; the table has {}",
                        shown(&key)
                    );
                };
                (vec![field.into()], vec![given])
            }
        };
        let tests = Vec::from_iter(fields.iter().zip(1..).map(|(field, number)| format!("{field} = ${number}")));
        let sql = format!(
            "SELECT *, _valid_from, _valid_to, _system_from, _system_to, _commit, _principal, _source, _confidence \
             FROM {} FOR SYSTEM_TIME ALL FOR VALID_TIME ALL WHERE {} ORDER BY _system_from, _valid_from",
            quoted(&self.table),
            tests.join(" AND ")
        );
        database.run(&sql, &json!(values).to_string(), false).await
    }
}
