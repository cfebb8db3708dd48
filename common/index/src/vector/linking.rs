//! Has `hnsw_rs` link the rows, and makes its graph flat and whole.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use hnsw_rs::prelude::{Distance, Hnsw};
use quire_model::{Result, refuse};
use quire_proto::GraphLayer;

use super::codes::{Codes, Ruler, Size};
use super::graph::{Graph, LINKS, NO_LINK, Walk};
use super::kernels::{KERNELS, Line, prefetch};

const BUILD_EFFORT: usize = 64;
/// A thread inserts this many neighbouring rows before it takes others.
const RUN_ROWS: usize = 256;
const GATHERING_DEPTH: usize = 4;
/// A round of insertion adds one row for this many that the graph has.
const ROUND_SHARE: usize = 2;
const MAX_LAYERS: usize = 16;
/// The top layer is the highest with this many nodes.
const MIN_ENTRIES: usize = 16;

/// A point of the library's is a row's codes, and then a line with their size: one place in memory for each distance.
/// Whatever the metric, links are by Euclidean distance, which keeps short vectors within reach.
struct ByCodes;

fn point(codes: &Codes, row: u32) -> Vec<Line> {
    let (Size { scale, square }, mut last) = (codes.sizes[row as usize], Line([0; 64]));
    let bytes = [scale, square].into_iter().flat_map(f32::to_le_bytes);
    last.0.iter_mut().zip(bytes).for_each(|(slot, byte)| *slot = byte.cast_signed());
    [codes.of_row(row), &[last]].concat()
}

impl Distance<Line> for ByCodes {
    #[inline]
    fn eval(&self, a: &[Line], b: &[Line]) -> f32 {
        let (mut dot, width) = ([0], a.len() - 1);
        prefetch(&b[width]);
        KERNELS.dots(&a[..width], b, &[0], &mut dot);
        let number = |point: &[Line], at: usize| {
            f32::from_le_bytes(std::array::from_fn(|byte| point[width].0[at + byte].cast_unsigned()))
        };
        (number(a, 4) + number(b, 4) - 2.0 * number(a, 0) * number(b, 0) * dot[0] as f32).max(0.0)
    }
}

/// With too few distinct rows to have an upper layer, the graph has no layer at all.
pub(super) fn link(
    codes: &Codes,
    rows: &[u32],
    threads: usize,
    is_given_up: &(dyn Fn() -> bool + Sync),
) -> Result<Graph> {
    // The library sees each vector once. Copies would fill each other's links, and shut a walk in.
    let (mut last_copies, mut distinct, mut copies) = (HashMap::new(), Vec::new(), Vec::new());
    for row in rows {
        match last_copies.insert((codes.of_row(*row), codes.sizes[*row as usize].scale.to_bits()), *row) {
            Some(earlier) => copies.push((earlier, *row)),
            None => distinct.push(*row),
        }
    }
    let built = Hnsw::new(LINKS, distinct.len(), MAX_LAYERS, BUILD_EFFORT, ByCodes);
    let insert = |row: &u32| built.insert_slice((&point(codes, *row), *row as usize));
    // Rows that come sorted make a poor graph, and scattered ones miss the processor's caches. So each round adds a
    // random sample to the graph, with near rows together.
    distinct.sort_unstable_by_key(|row| row.wrapping_mul(0x9E37_79B1));
    distinct.iter().take(1).for_each(insert);
    let (mut start, total) = (1, distinct.len());
    while start < total && !is_given_up() {
        let (round, next) =
            (&mut distinct[start..total.min(start + RUN_ROWS + start / ROUND_SHARE)], AtomicUsize::new(0));
        gather_near(codes, round, GATHERING_DEPTH);
        let next_run = || round.chunks(RUN_ROWS).nth(next.fetch_add(1, Ordering::Relaxed)).filter(|_| !is_given_up());
        std::thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(|| std::iter::from_fn(next_run).flatten().for_each(insert));
            }
        });
        start += round.len();
    }
    if is_given_up() {
        refuse!(Cancelled, "the index is no longer wanted");
    }
    let mut graph = flat(&built, codes.sizes.len());
    if !graph.0.is_empty() {
        reach_all(&mut graph, codes, &distinct);
        for (earlier, copy) in copies {
            let start = earlier as usize * 2 * LINKS;
            graph.0[0].links.copy_within(start..start + 2 * LINKS, copy as usize * 2 * LINKS);
            attach(&mut graph, earlier, copy);
        }
    }
    Ok(graph)
}

/// Groups scattered rows by the nearest of the first few, and each group likewise.
fn gather_near(codes: &Codes, rows: &mut [u32], depth: usize) {
    if depth == 0 || rows.len() < 8 {
        return;
    }
    let pivots = rows[..(rows.len() / 4).min(Ruler::AT_ONCE)].to_vec();
    let nearest_pivot = |row: &u32| {
        let (ruler, mut nearest) = (Ruler { codes, query: &codes.coded(*row), is_dot: false }, (f32::INFINITY, 0));
        ruler.measure(&pivots, |pivot, measured| {
            nearest = if measured < nearest.0 { (measured, pivot) } else { nearest }
        });
        (nearest.1, *row)
    };
    let mut placed = Vec::from_iter(rows.iter().map(nearest_pivot));
    placed.sort_by_key(|(pivot, _)| *pivot);
    let mut rest = rows;
    for group in placed.chunk_by(|a, b| a.0 == b.0) {
        let (own, others) = rest.split_at_mut(group.len());
        own.iter_mut().zip(group).for_each(|(slot, (_, row))| *slot = *row);
        gather_near(codes, own, depth - 1);
        rest = others;
    }
}

fn flat(built: &Hnsw<Line, ByCodes>, rows: usize) -> Graph {
    let index = built.get_point_indexation();
    let mut points: Vec<_> = (0..MAX_LAYERS)
        .filter(|level| index.get_layer_nb_point(*level) > 0)
        .flat_map(|level| index.get_layer_iterator(level))
        .collect();
    points.sort_unstable_by_key(|point| point.get_origin_id());
    let reaching = |layer: usize| points.iter().filter(|point| usize::from(point.get_point_id().0) >= layer).count();
    let Some(top) = (1..MAX_LAYERS).rfind(|layer| reaching(*layer) >= MIN_ENTRIES) else { return Graph(Vec::new()) };
    let mut layers = vec![GraphLayer::default(); top + 1];
    layers[0].links = vec![NO_LINK; rows * 2 * LINKS];
    for point in &points {
        let (row, level) = (point.get_origin_id(), usize::from(point.get_point_id().0));
        for (height, (layer, neighbours)) in
            layers.iter_mut().zip(point.get_neighborhood_id()).enumerate().take(level + 1)
        {
            let links = neighbours.iter().map(|neighbour| neighbour.d_id as u32).chain(std::iter::repeat(NO_LINK));
            if height == 0 {
                layer.links[row * 2 * LINKS..][..2 * LINKS].iter_mut().zip(links).for_each(|(slot, link)| *slot = link);
            } else {
                layer.nodes.push(row as u32);
                layer.links.extend(links.take(LINKS));
            }
        }
    }
    Graph(layers)
}

/// Links the host to a row that nothing reaches. If that costs the host a link, the row takes it over.
fn attach(graph: &mut Graph, host: u32, row: u32) {
    let mut add = |from: u32, to: u32| {
        let links = &mut graph.0[0].links[from as usize * 2 * LINKS..][..2 * LINKS];
        let slot = links.iter().position(|link| [to, NO_LINK].contains(link)).unwrap_or(2 * LINKS - 1);
        Some(std::mem::replace(&mut links[slot], to)).filter(|lost| ![to, NO_LINK].contains(lost))
    };
    add(host, row).and_then(|lost| add(row, lost));
}

/// The library keeps only a node's nearest links, and so leaves some rows with none that lead to them.
fn reach_all(graph: &mut Graph, codes: &Codes, rows: &[u32]) {
    let (mut is_reached, first) = (vec![false; codes.sizes.len()], graph.entries()[0]);
    for row in std::iter::once(first).chain(rows.iter().copied()) {
        if is_reached[row as usize] {
            continue;
        }
        if row != first {
            let ruler = Ruler { codes, query: &codes.coded(row), is_dot: false };
            let walk = Walk { ruler: &ruler, effort: 8, budget: usize::MAX, without: None };
            let near = graph.walk(&walk, |row| is_reached[row as usize]).unwrap_or_default();
            attach(graph, near.first().map_or(first, |nearest| nearest.row()), row);
        }
        let mut waiting = vec![row];
        while let Some(row) = waiting.pop() {
            if row != NO_LINK && !std::mem::replace(&mut is_reached[row as usize], true) {
                waiting.extend(graph.links(0, row));
            }
        }
    }
}
