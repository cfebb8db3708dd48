//! A derived row is as hidden as the versions that it comes of, and as the field that it was found in.
//!
//! It is judged by those versions as they are at the time of the read, so one that lags never outlasts a right.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use quire_model::derived::{DETAIL, ORIGIN};
use quire_model::{FieldId, Result, Table, TableId, Window, error};
use quire_proto::Right;
use quire_proto::derivation::Kind;
use quire_store::{Condition, Permit, Snapshot};
use roaring::RoaringTreemap;

use crate::Scope;

fn among(table: &Table, name: &str, ids: RoaringTreemap) -> Result<Condition> {
    let passes = move |rows: &RecordBatch| {
        let own = rows.column(0).as_primitive::<Int64Type>().iter();
        Ok(own.map(|id| id.map(|id| ids.contains(id as u64))).collect())
    };
    Ok(Condition::Test([table.field(name)?.clone()].into(), Box::new(passes)))
}

impl Scope {
    /// A table that another's definition names by its id.
    pub(crate) fn source(&self, id: u64) -> Result<&Arc<Table>> {
        let found = self.catalog.table_with(self.branch()?.id, TableId(id));
        found.ok_or_else(|| error!(Damaged, "a table that a definition rests on is missing"))
    }

    /// The caller's permit on a table, narrowed by its sources if it is derived.
    pub(crate) async fn with_origins(
        &self,
        table: &Table,
        permit: Option<Arc<Permit>>,
        snapshot: &Snapshot,
        window: Window,
    ) -> Result<Option<Arc<Permit>>> {
        let Some(own) = permit.clone().filter(|_| table.derivation.is_some()) else { return Ok(permit) };
        let mut conditions = Vec::new();
        for (texts, name) in table.texts().into_iter().zip([ORIGIN, DETAIL]) {
            let source = self.source(texts.table)?;
            let plain = texts.fields.iter().filter(|id| !self.is_masked(source, FieldId(**id)));
            let (plain, mut seen) = (RoaringTreemap::from_iter(plain.map(|id| u64::from(*id))), RoaringTreemap::new());
            if !plain.is_empty() {
                let permit = self.sight(source, &[Right::Select]).await?.permit;
                seen = snapshot.open(source.id, &self.engine.files).await?.under(permit).ids(window).await?;
            }
            conditions.push(among(table, name, seen)?);
            if matches!(table.derivation(), Some(Kind::Extractor(_))) {
                conditions.push(among(table, DETAIL, plain)?);
            }
        }
        // Only admins read the table of a view.
        let condition = if conditions.is_empty() { Condition::Any(conditions) } else { Condition::All(conditions) };
        Ok(Some(own.and(condition).into()))
    }
}
