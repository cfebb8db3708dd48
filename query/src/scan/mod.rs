//! A table as DataFusion sees it. Rows come only from [`Allowed`]; filters merely spare reading some.

mod keys;
mod pruning;
mod source;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result as Planned;
use datafusion::datasource::source::DataSourceExec;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use quire_model::{Field, Period, Result, SystemField, Table};
use quire_store::Allowed;

use self::pruning::{Bounds, Pruner};
use self::source::Source;
use crate::Scope;
use crate::errors::carried;

pub(crate) struct TableScan {
    scope: Scope,
    table: Arc<Table>,
    fields: Vec<Field>,
    schema: SchemaRef,
    window: Period,
}

/// The table's visible fields, then the hidden ones among `hidden`.
pub(crate) fn shown_fields(table: &Table, hidden: &BTreeSet<String>) -> Vec<Field> {
    let named =
        hidden.iter().filter_map(|name| table.find(name).cloned().or(SystemField::named(name).map(SystemField::field)));
    table.visible_fields().cloned().chain(named).collect()
}

impl TableScan {
    pub fn new(scope: &Scope, table: &Arc<Table>, hidden: &BTreeSet<String>, window: Period) -> Self {
        let mut fields = shown_fields(table, hidden);
        // Only a write reads beyond an instant, and only a write may know versions.
        fields.retain(|field| field.id != SystemField::Version.id() || window != Period::at(window.from));
        let schema = Arc::new(Schema::new(fields.iter().map(Field::arrow).collect::<Vec<_>>()));
        Self { scope: scope.clone(), table: table.clone(), fields, schema, window }
    }

    /// Where the key's fields are among the columns, if no two rows can share them.
    pub fn unique_places(&self) -> Option<Vec<usize>> {
        let places = self.table.key.iter().map(|id| self.fields.iter().position(|field| field.id == *id));
        places.collect::<Option<_>>().filter(|_| self.window == Period::at(self.window.from))
    }

    async fn source(&self, session: &dyn Session, wanted: Arc<[Field]>, filters: &[Expr]) -> Result<Source> {
        let (reader, mut bounds) = (self.scope.open(&self.table).await?, Bounds::new(&wanted));
        let key_fields: Vec<_> = self.table.fields_with(&self.table.key).cloned().collect();
        let keys = keys::named_by(filters, &key_fields);
        let keys = keys.as_ref().map(|keys| keys.sorted());
        self.scope.trace.read(self.table.id, keys.as_deref());
        let mut pieces: Vec<Allowed> = Vec::new();
        let path = if let Some(keys) = keys {
            pieces = reader.find(&key_fields, &keys, self.window).await?;
            "key index".to_owned()
        } else {
            let (pruner, mut groups, mut skipped) = (Pruner::new(session, filters, &self.schema, &self.fields), 0, 0);
            for part in reader.parts.iter() {
                let Some(footer) = part.footer(&reader.files).await? else {
                    pieces.push(reader.allowed(part, self.window).await?);
                    continue;
                };
                let kept = pruner.kept_groups(&footer);
                (groups, skipped) = (groups + footer.groups.len(), skipped + footer.groups.len() - kept.len());
                if !kept.is_empty() {
                    let allowed = reader.allowed(part, self.window).await?;
                    pieces.extend(kept.iter().map(|group| allowed.within(footer.groups[*group].clone())));
                    bounds.include(&footer, &kept);
                }
            }
            format!("scan, skipping {skipped} of {groups} row groups")
        };
        let description = format!("table={}, via {path}", self.table.name);
        Ok(Source::new(description, wanted, pieces, self.window, bounds, session.config().target_partitions()))
    }
}

impl fmt::Debug for TableScan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.table.name)
    }
}

#[async_trait]
impl TableProvider for TableScan {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Planned<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Planned<Arc<dyn ExecutionPlan>> {
        let wanted = match projection {
            Some(places) => places.iter().map(|place| self.fields[*place].clone()).collect(),
            None => self.fields.as_slice().into(),
        };
        Ok(DataSourceExec::from_data_source(self.source(session, wanted, filters).await.map_err(carried)?))
    }
}
