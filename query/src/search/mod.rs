//! Text, vector and hybrid search.
//!
//! Each search is a function that can be worked out row by row. Before a plan runs, [`settle`] gives the scoring
//! functions their statistics, and narrows a scan under `ORDER BY … LIMIT` to the rows that can make the limit. The
//! plan still filters, scores and sorts those, so an index changes no answer.

mod away;
mod functions;
mod origin;
mod ranking;
mod searches;

pub(crate) use functions::{Call, Kind, conform, function};
pub(crate) use origin::{Origin, substituted};
pub(crate) use ranking::{precision, settle};
pub(crate) use searches::{Texts, nearest, side_by_side};
