//! Prepared reads by key and prepared searches, run without planning.
//!
//! The second run of a statement looks at its plan for one of these shapes. From then on, until a definition changes,
//! each run checks the caller's rights and goes straight to the operators that the plan would have used. Whatever is
//! out of the ordinary, such as a parameter of another type, is left to the planner.

mod run;
mod shape;

use std::sync::Arc;

use arrow::array::RecordBatch;
use parking_lot::Mutex;
use quire_model::{BranchId, Result};

use self::shape::Shape;
use crate::Scope;
use crate::syntax::Select;

/// What the runs of one parsed query have found out about it. It holds nothing of a caller's or a snapshot's.
#[derive(Default)]
pub struct Memo(Mutex<Known>);

#[derive(Default, Clone)]
enum Known {
    #[default]
    Nothing,
    HasRun,
    /// For one version of the catalog and one branch.
    Shape((u64, BranchId), Option<Arc<Shape>>),
}

/// The query's whole result. `None` if it has to be planned.
pub async fn shortcut(scope: &Arc<Scope>, select: &Select) -> Result<Option<RecordBatch>> {
    let Ok(branch) = &scope.branch else { return Ok(None) };
    let (stamp, known) = ((scope.catalog.version, branch.id), select.memo.0.lock().clone());
    let shape = match known {
        Known::Shape(made_for, shape) if made_for == stamp => shape,
        Known::Nothing => {
            *select.memo.0.lock() = Known::HasRun;
            None
        }
        _ => {
            let shape = Shape::of(scope, select).map(Arc::new);
            *select.memo.0.lock() = Known::Shape(stamp, shape.clone());
            shape
        }
    };
    match shape {
        Some(shape) => shape.run(scope).await,
        None => Ok(None),
    }
}

impl std::fmt::Debug for Memo {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("memo")
    }
}
