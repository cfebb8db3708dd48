//! `identity::resolve`: the records that shared identifiers link, through the rows of extractors that the caller sees.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, StringViewArray};
use arrow::compute::{filter_record_batch, is_not_null};
use arrow::datatypes::Int64Type;
use datafusion::catalog::TableProvider;
use futures::TryStreamExt;
use quire_extract::Kind;
use quire_model::convert::convert;
use quire_model::derived::{ORIGIN, VALUE};
use quire_model::{Field, Result, Table, Type, Window, error, ipc};
use quire_proto::Right;
use quire_proto::derivation::Kind as Derivation;
use quire_store::TableReader;

use crate::errors::Refused;
use crate::scan::TableScan;
use crate::table_functions::{Arguments, computed};
use crate::when::When;
use crate::{Reservation, Scope};

struct Extractor {
    source: Arc<Table>,
    reader: TableReader,
    window: Window,
    /// The origin, the value and the record.
    fields: Arc<[Field]>,
}

impl Extractor {
    /// The rows that have one of the values in one of its fields.
    async fn rows(&self, field: usize, values: ArrayRef, memory: &Reservation) -> Result<Vec<RecordBatch>> {
        let mut all = Vec::new();
        for found in self.reader.find_all(&self.fields[field], &values, self.window).await? {
            let mut batches = found.read(self.fields.clone()).await?;
            while let Some(batch) = batches.try_next().await? {
                // They are held as text in sets too.
                memory.try_grow(3 * ipc::weight(&batch)).refused()?;
                // A row that came of another table, before `OR REPLACE`, has no origin.
                all.push(filter_record_batch(&batch, &is_not_null(batch.column(0))?)?);
            }
        }
        Ok(all)
    }
}

pub(crate) fn call(scope: &Scope, when: When, given: Arguments) -> Result<Arc<dyn TableProvider>> {
    given.expect(2, &["'kind'", "value"])?;
    // Its answer changes with the extractors that there are.
    scope.notes.used_the_moment();
    let is_open = |table: &&Arc<Table>| {
        matches!(table.derivation(), Some(Derivation::Extractor(_)))
            && [table.id.0, table.texts()[0].table]
                .iter()
                .all(|id| scope.is_admin || scope.access.has(Right::Select, *id))
            && !table.visible_fields().any(|field| scope.is_masked(table, field.id))
    };
    let tables = Arc::<[_]>::from_iter(scope.catalog.tables(scope.branch()?.id).filter(is_open).cloned());
    for table in tables.iter() {
        scope.notes.named(&table.name);
        scope.require(when.rights(), table.id, &table.name)?;
    }
    let fields = [("table_name", Type::String), ("record", Type::String)];
    computed(scope, &fields, move |scope| resolve(scope, tables.clone(), when, given.clone()))
}

async fn resolve(scope: Scope, tables: Arc<[Arc<Table>]>, when: When, given: Arguments) -> Result<Vec<ArrayRef>> {
    let kind =
        Kind::named(&given.text(0)?.ok_or_else(|| error!(BadParameter, "the kind of an identifier cannot be NULL"))?)?;
    let (mut extractors, memory) = (Vec::new(), scope.engine.reserve("identities", 0)?);
    for table in tables.iter() {
        let (reader, window, _) = TableScan::new(&scope, table, &BTreeSet::new(), when).open_whole().await?;
        let fields =
            [ORIGIN, VALUE, "record"].into_iter().map(|name| table.field(name).cloned()).collect::<Result<_>>()?;
        extractors.push(Extractor { source: scope.source(table.texts()[0].table)?.clone(), reader, window, fields });
    }
    // No value of one kind is also one of another.
    let mut next = Vec::from_iter(kind.find(&given.text(1)?.unwrap_or_default()));
    let (mut values, mut versions, mut records) =
        (HashSet::<_>::from_iter(next.clone()), HashSet::new(), BTreeSet::new());
    while !next.is_empty() {
        let (wanted, mut origins) =
            (Arc::new(StringViewArray::from(std::mem::take(&mut next))), BTreeMap::<_, Vec<_>>::new());
        for extractor in &extractors {
            for rows in extractor.rows(1, wanted.clone(), &memory).await? {
                let (source, keys) = (&extractor.source, convert(rows.column(2), &Type::String)?);
                records.extend(keys.as_string_view().iter().flatten().map(|key| (&source.name, key.to_owned())));
                let found = rows.column(0).as_primitive::<Int64Type>().iter().flatten();
                origins
                    .entry(source.id)
                    .or_default()
                    .extend(found.filter(|origin| versions.insert((source.id, *origin))));
            }
        }
        for extractor in &extractors {
            let own = Int64Array::from(origins.get(&extractor.source.id).cloned().unwrap_or_default());
            for rows in extractor.rows(0, Arc::new(own), &memory).await? {
                let found = rows.column(1).as_string_view().iter().flatten().map(str::to_owned);
                next.extend(found.filter(|value| values.insert(value.clone())));
            }
        }
        tokio::task::yield_now().await;
    }
    let (names, keys): (Vec<&String>, Vec<String>) = records.into_iter().unzip();
    Ok(vec![Arc::new(StringViewArray::from_iter_values(names)), Arc::new(StringViewArray::from(keys))])
}
