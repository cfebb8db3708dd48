//! A table as DataFusion sees it. Rows come only from [`quire_store::Allowed`]; filters merely spare reading some.

mod keys;
mod pruning;
mod source;
mod veil;

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{DFSchema, Result as Planned};
use datafusion::datasource::source::DataSourceExec;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use quire_model::{Field, Period, Result, SystemField, Table, internal};
use quire_proto::Right;

use self::pruning::{Bounds, Pruner};
use self::source::{Piece, Source};
use self::veil::Veil;
use crate::Scope;
use crate::errors::carried;
use crate::plan::{Formula, has_subquery};
use crate::reads::Filter;
use crate::when::When;

pub(crate) struct TableScan {
    scope: Scope,
    table: Arc<Table>,
    fields: Vec<Field>,
    schema: SchemaRef,
    when: When,
    /// Whose policies a row must pass.
    commands: Vec<Right>,
}

/// The table's visible fields, then the hidden ones among `hidden`.
pub(crate) fn shown_fields(table: &Table, hidden: &BTreeSet<String>) -> Vec<Field> {
    let named =
        hidden.iter().filter_map(|name| table.find(name).cloned().or(SystemField::named(name).map(SystemField::field)));
    table.visible_fields().cloned().chain(named.filter(|field| field.id != SystemField::Version.id())).collect()
}

impl TableScan {
    pub fn new(scope: &Scope, table: &Arc<Table>, hidden: &BTreeSet<String>, when: When) -> Self {
        Self::with_fields(scope, table, shown_fields(table, hidden), when, vec![Right::Select])
    }

    /// Also has the versions' ids and the stored values of masked fields, under names that only the write knows.
    pub fn for_write(
        scope: &Scope,
        table: &Arc<Table>,
        hidden: &BTreeSet<String>,
        portion: Period,
        command: Right,
    ) -> Self {
        let (mut fields, version) = (shown_fields(table, hidden), SystemField::Version.field());
        let masked = table.fields.iter().filter(|field| scope.is_masked(table, field.id));
        fields.extend(masked.chain([&version]).map(|field| scope.as_stored(field)));
        Self::with_fields(scope, table, fields, When::valid(portion), vec![Right::Select, command])
    }

    fn with_fields(
        scope: &Scope,
        table: &Arc<Table>,
        mut fields: Vec<Field>,
        when: When,
        commands: Vec<Right>,
    ) -> Self {
        fields.iter_mut().for_each(|field| field.not_null &= !scope.is_masked(table, field.id));
        // The past may be older than a constraint.
        fields.iter_mut().for_each(|field| {
            field.not_null &=
                field.not_null_since == 0 || (when == When::default() && field.not_null_since <= scope.now.0)
        });
        let schema = Arc::new(Schema::new(fields.iter().map(Field::arrow).collect::<Vec<_>>()));
        Self { scope: scope.clone(), table: table.clone(), fields, schema, when, commands }
    }

    /// Where the key's fields are among the columns, if no two rows can share them.
    pub fn unique_places(&self) -> Option<Vec<usize>> {
        let places = self.table.key.iter().map(|id| self.fields.iter().position(|field| field.id == *id));
        places.collect::<Option<_>>().filter(|_| self.when.is_point())
    }

    /// Whether the filter reads a field whose stored values are not those that the caller sees.
    fn reads_masked(&self, filter: &Expr) -> bool {
        let is_masked =
            |name: &str| self.table.find(name).is_some_and(|field| self.scope.is_masked(&self.table, field.id));
        filter.column_refs().iter().any(|column| is_masked(&column.name))
    }

    /// The filters that can be asked of a version as it was written. Leaving one out only widens what was read.
    fn lasting(&self, session: &dyn Session, filters: &[Expr]) -> Option<Filter> {
        let is_cut = |name: &str| SystemField::named(name).is_some_and(SystemField::follows_closures);
        let is_lasting = |filter: &&Expr| {
            !filter.is_volatile()
                && !self.reads_masked(filter)
                && !has_subquery(filter)
                && !filter.column_refs().iter().any(|column| is_cut(&column.name))
        };
        let condition = conjunction(filters.iter().filter(is_lasting).cloned())?;
        let is_used = |field: &&Field| condition.column_refs().iter().any(|column| column.name == field.name);
        let fields: Arc<[Field]> = self.fields.iter().filter(is_used).cloned().collect();
        let columns: Vec<_> = fields.iter().map(|field| field.arrow().with_nullable(true)).collect();
        let condition =
            session.create_physical_expr(condition, &DFSchema::try_from(Schema::new(columns)).ok()?).ok()?;
        Some(Filter { permit: None, fields, condition: Some(Formula(condition)) })
    }

    async fn source(&self, session: &dyn Session, wanted: Arc<[Field]>, filters: &[Expr]) -> Result<Source> {
        let (scope, sight) = (&self.scope, self.scope.sight(&self.table, &self.commands).await?);
        let (window, snapshot) = self.when.resolve(scope).await?;
        let reader = snapshot.open(self.table.id, &scope.engine.files).await?.under(sight.permit.clone());
        let key_fields: Vec<_> = self.table.fields_with(&self.table.key).cloned().collect();
        let keys = keys::named_by(filters, &key_fields);
        let keys = keys.as_ref().map(|keys| keys.sorted());
        scope.notes.used(keys.is_some());
        let is_key = |name: &str| key_fields.iter().any(|field| field.name == name);
        let is_narrower = scope.is_in_transaction
            && filters.iter().flat_map(Expr::column_refs).any(|column| !is_key(&column.name))
            && scope.reads.has_room_for_filter(self.table.id);
        match &keys {
            _ if !self.when.is_open() || internal::with_id(self.table.id).is_some() => {}
            Some(keys) if !is_narrower => scope.reads.looked_up(&self.table, &key_fields, keys),
            _ if !scope.is_in_transaction => scope.reads.scanned(self.table.id, None),
            _ => {
                let filter =
                    self.lasting(session, filters).or_else(|| sight.permit.as_ref().map(|_| Filter::default()));
                scope
                    .reads
                    .scanned(self.table.id, filter.map(|filter| Filter { permit: sight.permit.clone(), ..filter }));
            }
        }
        // Skipping rows by statistics must not show, so a caller under rules skips only by what is then applied exactly.
        let veil = sight.permit.is_some().then(|| {
            let plain = filters.iter().filter(|filter| keys.is_none() && !self.reads_masked(filter));
            Veil::new(session, plain, &wanted, sight.masks.clone())
        });
        let (veil, mut bounds, mut pieces) = (veil.transpose()?, Bounds::new(&wanted), Vec::new());
        let path = if let Some(keys) = keys {
            pieces.extend(reader.find(&key_fields, &keys, window).await?.into_iter().map(Piece::kept));
            "key index".to_owned()
        } else {
            let filters = veil.as_ref().map_or(filters, |veil| &veil.filters);
            let (pruner, mut groups, mut skipped) = (Pruner::new(session, filters, &self.schema, &self.fields), 0, 0);
            for part in reader.parts.iter().filter(|part| part.may_show(window)) {
                let Some(footer) = part.footer(&reader.files).await? else {
                    pieces.push(Piece::kept(reader.allowed(part, window).await?));
                    continue;
                };
                let kept = pruner.kept_groups(&footer);
                (groups, skipped) = (groups + footer.groups.len(), skipped + footer.groups.len() - kept.len());
                if veil.is_some() {
                    let allowed = reader.allowed(part, window).await?;
                    let piece = |(group, rows): (usize, &Range<u32>)| Piece {
                        rows: allowed.within(rows.clone()),
                        is_kept: kept.contains(&group),
                    };
                    pieces.extend(footer.groups.iter().enumerate().map(piece));
                } else if !kept.is_empty() {
                    let allowed = reader.allowed(part, window).await?;
                    pieces.extend(kept.iter().map(|group| Piece::kept(allowed.within(footer.groups[*group].clone()))));
                    bounds.include(&footer, &kept);
                }
            }
            if veil.is_some() { "scan".to_owned() } else { format!("scan, skipping {skipped} of {groups} row groups") }
        };
        let description = format!("table={}, via {path}", self.table.name);
        Ok(Source::new(description, wanted, pieces, window, bounds, veil, session.config().target_partitions()))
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
