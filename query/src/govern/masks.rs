//! Masks replace a field's values as they are read, before any expression of the caller's sees them.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, new_null_array};
use arrow::datatypes::SchemaRef;
use datafusion::execution::TaskContext;
use quire_model::rules::Rules;
use quire_model::{Field, FieldId, Result, Table, error, ipc};
use quire_proto::ScanMask;
use quire_store::stored_batch;

use super::resolve::{Resolver, or_null};
use crate::Scope;
use crate::plan::Formula;
use crate::spread::Codec;

/// Starts the name under which a write reads a field for itself. No defined name has a control character.
pub(crate) const STORED_MARK: &str = "\u{1f}stored";

/// In the order of their definitions. A later mask of a field reads what the earlier one gave.
#[derive(Default)]
pub(crate) struct Masks(Vec<Mask>);

struct Mask {
    field: Field,
    inputs: Vec<Field>,
    /// `None` if it fails for this caller, who then reads NULL.
    formula: Option<(Formula, SchemaRef)>,
}

impl Scope {
    /// Whether the caller reads the field through a mask, or the text that it is embedded from.
    pub(crate) fn is_masked(&self, table: &Table, field: FieldId) -> bool {
        self.has_mask(table, field.0) || self.has_masked_text(table, table.fields_with(&[field]).next())
    }

    fn has_mask(&self, table: &Table, field: u32) -> bool {
        let mut masks = self.catalog.rules(table.id).into_iter().flat_map(|rules| &rules.stored.masks);
        !self.is_admin && masks.any(|mask| mask.field == field && !self.access.is_among(&mask.roles))
    }

    fn has_masked_text(&self, table: &Table, field: Option<&Field>) -> bool {
        let texts = field.and_then(|field| field.embedding.as_ref()?.texts.as_ref());
        texts.is_some_and(|texts| texts.fields.iter().any(|id| self.has_mask(table, *id)))
    }

    /// The field under a name that no mask covers, and that the statement's text cannot know.
    pub(crate) fn as_stored(&self, field: &Field) -> Field {
        Field { name: format!("{STORED_MARK} {:x} {}", self.nonce, field.id), ..field.clone() }
    }
}

impl Mask {
    fn covers(&self, field: &Field) -> bool {
        field.id == self.field.id && !field.name.starts_with(STORED_MARK)
    }
}

impl Masks {
    pub(super) async fn new(resolver: &mut Resolver<'_>, rules: &Rules) -> Result<Self> {
        let (access, mut masks) = (&resolver.scope.access, Vec::new());
        for mask in rules.masks.iter().filter(|mask| !access.is_among(&mask.stored.roles)) {
            let inputs = mask.table.fields.clone();
            let field = inputs.iter().find(|field| field.id.0 == mask.stored.field).cloned();
            let field = field.ok_or_else(|| error!(Damaged, "a mask lacks its field"))?;
            let formula = resolver.unless_it_fails(mask, &field.ty).await?.map(|resolved| {
                let formula = Formula::new(&resolved.scope.engine, resolved.expr, &resolved.schema);
                formula.map(|formula| (formula, resolved.schema.inner().clone()))
            });
            masks.push(Mask { field, inputs, formula: formula.transpose()? });
        }
        Ok(Self(masks))
    }

    /// An embedding of a masked text reads as NULL.
    pub(super) fn add_embedded(&mut self, scope: &Scope, table: &Table) {
        let hidden = table.fields.iter().filter(|field| scope.has_masked_text(table, Some(field)));
        // A mask has some input, and the key is at hand.
        let inputs = || table.fields_with(&table.key).cloned().collect();
        self.0.extend(hidden.map(|field| Mask { field: field.clone(), inputs: inputs(), formula: None }));
    }

    /// Those that cover any of the fields.
    pub fn pack(&self, fields: &[Field], codec: &Codec) -> Result<Vec<ScanMask>> {
        let one = |Mask { field, inputs, formula }: &Mask| {
            let (formula, schema) =
                formula.as_ref().map(|(formula, schema)| (formula.pack(codec), ipc::encode(schema, &[]))).unzip();
            let (field, inputs) = (Some(field.stored()), inputs.iter().map(Field::stored).collect());
            Ok(ScanMask {
                field,
                inputs,
                formula: formula.transpose()?,
                schema: schema.transpose()?.unwrap_or_default(),
            })
        };
        self.over(fields).map(one).collect()
    }

    pub fn unpack(masks: Vec<ScanMask>, task: &TaskContext, codec: &Codec) -> Result<Self> {
        let one = |ScanMask { field, inputs, formula, schema }| {
            let unpack = |formula| {
                ipc::decode(schema)
                    .and_then(|(schema, _)| Ok((Formula::unpack(formula, &schema, task, codec)?, schema)))
            };
            let inputs = inputs.iter().map(Field::from_stored).collect::<Result<_>>()?;
            Ok(Mask {
                field: Field::from_stored(&field.unwrap_or_default())?,
                inputs,
                formula: formula.map(unpack).transpose()?,
            })
        };
        masks.into_iter().map(one).collect::<Result<_>>().map(Self)
    }

    fn over<'a>(&'a self, fields: &'a [Field]) -> impl Iterator<Item = &'a Mask> {
        self.0.iter().filter(|mask| fields.iter().any(|field| mask.covers(field)))
    }

    /// What to read for these fields: them, and then what their masks read.
    pub fn inputs(&self, fields: &[Field]) -> Arc<[Field]> {
        fields.iter().chain(self.over(fields).flat_map(|mask| &mask.inputs)).cloned().collect()
    }

    /// The fields as the caller sees them, from a batch of their [inputs](Masks::inputs).
    pub fn apply(&self, fields: &[Field], read: RecordBatch) -> Result<RecordBatch> {
        if read.num_columns() == fields.len() {
            return Ok(read);
        }
        let ((stored, mut rest), rows) = (read.columns().split_at(fields.len()), read.num_rows());
        let mut masked: HashMap<FieldId, ArrayRef> = HashMap::new();
        for Mask { field, inputs, formula } in self.over(fields) {
            let columns = inputs.iter().zip(rest.split_off(..inputs.len()).unwrap_or_default());
            let earlier = |input: &Field| masked.get(&input.id).filter(|_| input.id == field.id);
            let columns = columns.map(|(input, values)| earlier(input).unwrap_or(values).clone()).collect();
            let values = match formula {
                Some((formula, schema)) => or_null(formula, &ipc::batch(schema.clone(), columns, rows)?, &field.ty)?,
                None => new_null_array(&field.ty.arrow(), rows),
            };
            masked.insert(field.id, values);
        }
        let shown = |field: &Field| masked.get(&field.id).filter(|_| !field.name.starts_with(STORED_MARK));
        let columns = fields.iter().zip(stored).map(|(field, values)| (field, shown(field).unwrap_or(values).clone()));
        stored_batch(&columns.collect::<Vec<_>>(), rows)
    }
}
