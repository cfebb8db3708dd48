//! What a search needs of a scan: the values that it looks at, and the rows that its caller sees.

use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::logical_expr::Expr;
use quire_index::text::{Analyzer, Query};
use quire_model::convert::convert;
use quire_model::{Field, Result, SystemField, Table, Type};
use quire_proto::Index;
use quire_store::{Allowed, Searched, Side};

use super::{Layout, TableScan};
use crate::plan::{Formula, fields_read, folded};
use crate::search::{Call, Kind, side_by_side};

/// A `MATCHES` that a scan answers by itself.
pub(super) struct Match {
    pub index: String,
    text: Expr,
    analyzer: Arc<Analyzer>,
    query: String,
    takes_any: bool,
}

impl TableScan {
    /// Equal for two scans that show the same rows.
    pub fn identity(&self) -> impl std::fmt::Debug {
        (self.table.id, self.when, &self.commands)
    }

    pub fn is_at_one_time(&self) -> bool {
        self.when.is_point()
    }

    /// The scan with one more column, for the versions' ids, and a name for that which no other in the plan has.
    pub fn with_versions(&self, place: &[usize]) -> (Self, String) {
        let name = format!("\u{1f}version {} of {place:?}", self.layout.fields.len());
        let fields =
            self.layout.fields.iter().cloned().chain([Field { name: name.clone(), ..SystemField::Version.field() }]);
        (Self { layout: Layout::of(fields.collect()), ..self.clone() }, name)
    }

    /// An index holds stored values, so a caller who reads the field through a mask has none.
    pub fn index_for(&self, value: &Expr, method: &str) -> Option<&Index> {
        self.table
            .index_on(self.table.find(&value.try_as_col()?.name)?.id, method)
            .filter(|_| !self.reads_masked(value))
    }

    /// The optimizer can move a search to another field than it was written on, where it keeps its analyzer.
    pub fn text_index_for(&self, text: &Expr, analyzer: &Analyzer) -> Option<&Index> {
        let own = Analyzer::of_field(&self.table.find(&text.try_as_col()?.name)?.arrow()).ok()?;
        self.index_for(text, Table::SEARCH).filter(|_| own.fingerprint == analyzer.fingerprint)
    }

    /// The values of an expression over its columns, and any index that holds them.
    pub async fn searched(&self, value: &Expr, index: Option<&Index>, is_text: bool) -> Result<Arc<Searched>> {
        let fields = fields_read(value, &self.layout.fields);
        let formula = Formula::over(&self.scope.engine, value.clone(), &fields)?;
        let masks = self.scope.sight(&self.table, &self.commands).await?.masks;
        let searched = Searched {
            inputs: masks.inputs(&fields),
            side: index.map(|index| Side::of_index(&self.table, index)).transpose()?.and_then(|mut sides| sides.pop()),
            values: Box::new(move |read| {
                let values = formula.evaluate(&masks.apply(&fields, read)?)?;
                if is_text { convert(&values, &Type::String) } else { Ok(values) }
            }),
        };
        Ok(searched.into())
    }

    /// Every row that the caller sees. Any of them can change a score or a rank, so all count as read.
    pub async fn pieces(&self, searched: &Searched) -> Result<Vec<Allowed>> {
        let ((reader, window, _), mut pieces) = (self.open_whole().await?, Vec::new());
        for part in reader.warmed(window) {
            pieces.extend(reader.allowed(part, window).await?.pieces(searched));
        }
        Ok(pieces)
    }

    /// Once a search has chosen a few rows, their text is cheaper to read than the index is.
    pub(super) fn as_match(&self, filter: &Expr) -> Option<Match> {
        let (call @ Call { kind: Kind::Matches { takes_any }, .. }, [text, query]) = Call::in_expr(filter)? else {
            return None;
        };
        let index = self.text_index_for(text, &call.analyzer).filter(|_| self.chosen.is_none())?.name.clone();
        let query = folded(query.clone(), &DFSchema::empty()).ok()?;
        let query = query.as_literal()?.try_as_str()?.unwrap_or_default().into();
        Some(Match { index, text: text.clone(), analyzer: call.analyzer.clone(), query, takes_any: *takes_any })
    }

    /// Each part's rows, less those that do not match.
    pub(super) async fn matching(&self, wanted: &Match, parts: Vec<Allowed>) -> Result<Vec<Allowed>> {
        let index = self.text_index_for(&wanted.text, &wanted.analyzer);
        let (searched, takes_any) = (self.searched(&wanted.text, index, true).await?, wanted.takes_any);
        let query = Arc::new(Query::parse(&wanted.analyzer, &wanted.query));
        let job = |rows: Allowed| {
            let (searched, analyzer, query) = (searched.clone(), wanted.analyzer.clone(), query.clone());
            (rows.count(), async move {
                let mut found = Vec::new();
                for piece in rows.clone().pieces(&searched) {
                    found.push(piece.search_text(&searched, &analyzer, &query).await?.matching(&query, takes_any));
                }
                Ok(rows.joining(found))
            })
        };
        side_by_side(parts.into_iter().map(job).collect()).await
    }
}
