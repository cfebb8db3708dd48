//! Writes named windows out where they are used. DataFusion finds them only in outputs, and only after a bare `OVER`.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    Expr, Function, Ident, NamedWindowDefinition, NamedWindowExpr, OrderBy, Query, Select, VisitMut, VisitorMut,
    WindowFrameBound, WindowFrameUnits, WindowSpec, WindowType,
};
use quire_model::names::shown;
use quire_model::{Error, Result, error, refuse};

use super::spellings::Copies;
use crate::syntax::name_of;

/// `order` is that of the query whose whole body this is.
pub(super) fn write_out(select: &mut Select, order: Option<&mut OrderBy>, copies: &mut Copies) -> Result<()> {
    if select.named_window.is_empty() {
        return Ok(());
    }
    let mut windows = Windows { named: HashMap::new(), copies, depth: 0 };
    for NamedWindowDefinition(name, written) in std::mem::take(&mut select.named_window) {
        let window = match written {
            NamedWindowExpr::NamedWindow(other) => windows.copy_of(&other)?,
            NamedWindowExpr::WindowSpec(window) => windows.whole(window)?,
        };
        if windows.named.insert(name_of(&name), window).is_some() {
            refuse!(Windowing, "window {} is defined twice", shown(&name_of(&name)));
        }
    }
    let refusal = select.visit(&mut windows).break_value();
    refusal.or_else(|| order?.visit(&mut windows).break_value()).map_or(Ok(()), Err)
}

/// For a call that [`write_out`] has passed, or that stands where no window is defined.
pub(super) fn check_names_none(call: &Function) -> Result<()> {
    match &call.over {
        Some(WindowType::NamedWindow(name) | WindowType::WindowSpec(WindowSpec { window_name: Some(name), .. })) => {
            Err(unknown(name))
        }
        _ => Ok(()),
    }
}

/// With no frame, DataFusion would leave a row's peers out wherever it believes the order to have no ties. It takes only
/// some types for `RANGE`, which with no offset means the same as `GROUPS`.
pub(super) fn write_frame(call: &mut Function) {
    use WindowFrameBound::{Following, Preceding};
    if let Some(WindowType::WindowSpec(window)) = &mut call.over
        && !window.order_by.is_empty()
    {
        let frame = window.window_frame.get_or_insert_default();
        let mut bounds = std::iter::once(&frame.start_bound).chain(&frame.end_bound);
        let has_offset = bounds.any(|bound| matches!(bound, Preceding(Some(_)) | Following(Some(_))));
        if frame.units == WindowFrameUnits::Range && !has_offset {
            frame.units = WindowFrameUnits::Groups;
        }
    }
}

fn unknown(name: &Ident) -> Error {
    error!(UnknownObject, "window {} does not exist", shown(&name_of(name)))
}

struct Windows<'a> {
    named: HashMap<String, WindowSpec>,
    copies: &'a mut Copies,
    /// How many subqueries lie around what is being visited. Each has its own windows.
    depth: usize,
}

impl Windows<'_> {
    fn copy_of(&mut self, name: &Ident) -> Result<WindowSpec> {
        let window = self.named.get(&name_of(name)).ok_or_else(|| unknown(name))?;
        self.copies.charge(window, 1)?;
        Ok(window.clone())
    }

    /// The window, with the clauses of any that it names.
    fn whole(&mut self, own: WindowSpec) -> Result<WindowSpec> {
        let Some(name) = &own.window_name else { return Ok(own) };
        let mut window = self.copy_of(name)?;
        let name = name_of(name);
        if !own.partition_by.is_empty() {
            refuse!(Windowing, "a window that builds on {} cannot have its own PARTITION BY", shown(&name));
        }
        if !own.order_by.is_empty() && !window.order_by.is_empty() {
            refuse!(Windowing, "window {} has an ORDER BY already", shown(&name));
        }
        if window.window_frame.is_some() {
            refuse!(Windowing, "window {} has a frame, so name it after OVER with no parentheses", shown(&name));
        }
        window.order_by.extend(own.order_by);
        Ok(WindowSpec { window_frame: own.window_frame, ..window })
    }

    fn write_into(&mut self, call: &mut Function) -> Result<()> {
        let window = match call.over.take() {
            Some(WindowType::NamedWindow(name)) => self.copy_of(&name)?,
            Some(WindowType::WindowSpec(window)) => self.whole(window)?,
            None => return Ok(()),
        };
        call.over = Some(WindowType::WindowSpec(window));
        Ok(())
    }
}

impl VisitorMut for Windows<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<Error> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Error> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        match expr {
            Expr::Function(call) if self.depth == 0 => super::rewrite::flow(self.write_into(call)),
            _ => ControlFlow::Continue(()),
        }
    }
}
