//! Breadth-first reach, and shortest paths.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use arrow::array::BooleanBufferBuilder;
use quire_model::Result;

use super::{GivenUp, Graph, Way, go_on};

/// For each number of hops from 0, the nodes that take no fewer.
pub fn reach(graph: &Graph, start: u32, max_hops: u64, ways: &[Way], given_up: GivenUp) -> Result<Vec<Vec<u32>>> {
    let mut seen = BooleanBufferBuilder::new(0);
    seen.append_n(graph.numbers() as usize, false);
    seen.set_bit(start as usize, true);
    let mut levels = vec![vec![start]];
    for hops in 0..max_hops {
        let mut next = Vec::new();
        for nodes in levels[hops as usize].chunks(1024) {
            go_on(given_up)?;
            for (node, way) in nodes.iter().flat_map(|node| ways.iter().map(move |way| (*node, *way))) {
                graph.edges(node, way, |other, _| {
                    if !seen.get_bit(other as usize) {
                        seen.set_bit(other as usize, true);
                        next.push(other);
                    }
                });
            }
        }
        if next.is_empty() {
            break;
        }
        next.sort_unstable_by_key(|node| graph.order(*node));
        levels.push(next);
    }
    Ok(levels)
}

/// How a search has come to a node.
#[derive(Clone, Copy)]
struct Step {
    cost: f64,
    from: u32,
    weight: f64,
}

/// One of Dijkstra's searches. The bits of a cost, which is never negative, sort as it does.
struct Search {
    way: Way,
    steps: HashMap<u32, Step>,
    open: BinaryHeap<Reverse<(u64, u64, u32)>>,
}

impl Search {
    fn new(start: u32, way: Way) -> Self {
        let steps = [(start, Step { cost: 0.0, from: start, weight: 0.0 })].into();
        Self { way, steps, open: [Reverse((0, 0, start))].into() }
    }

    /// The least cost of a node that is still open.
    fn least(&mut self) -> Option<f64> {
        while let Reverse((cost, _, node)) = self.open.peek()?
            && *cost != self.steps[node].cost.to_bits()
        {
            self.open.pop();
        }
        self.open.peek().map(|Reverse((cost, ..))| f64::from_bits(*cost))
    }

    /// The steps from a node back to the start, each with the node that it leads to.
    fn back_from(&self, node: u32) -> impl Iterator<Item = (u32, Step)> {
        let steps = std::iter::successors(Some((node, self.steps[&node])), |(_, step)| {
            Some((step.from, self.steps[&step.from]))
        });
        steps.take_while(|(node, step)| step.from != *node)
    }
}

/// Each node of a cheapest path, with the cost so far. Empty if there is none. No weight is under `lightest`, which is
/// not negative, and an edge with an infinite one is not taken.
pub fn path(
    graph: &Graph,
    [from, to]: [u32; 2],
    (weight, lightest): (impl Fn(u32) -> f64, f64),
    given_up: GivenUp,
) -> Result<Vec<(u32, f64)>> {
    let (mut forward, mut backward) = (Search::new(from, Way::Out), Search::new(to, Way::In));
    // The cheapest node that both have come to.
    let mut meeting = (from == to).then_some((0, 0, from));
    // A path on which they have not met has an edge between two nodes that are not settled.
    while let Some((ahead, behind)) = forward.least().zip(backward.least())
        && meeting.is_none_or(|(cost, ..)| ahead + lightest + behind < f64::from_bits(cost))
    {
        go_on(given_up)?;
        let is_forward = forward.steps.len() <= backward.steps.len();
        let (own, other) = if is_forward { (&mut forward, &backward) } else { (&mut backward, &forward) };
        let Some(Reverse((so_far, _, node))) = own.open.pop() else { break };
        graph.edges(node, own.way, |next, row| {
            let (weight, order) = (weight(row), graph.order(next));
            let cost = f64::from_bits(so_far) + weight;
            if cost < own.steps.get(&next).map_or(f64::INFINITY, |known| known.cost) {
                own.steps.insert(next, Step { cost, from: node, weight });
                own.open.push(Reverse((cost.to_bits(), order, next)));
                let whole = other.steps.get(&next).map(|rest| ((cost + rest.cost).to_bits(), order, next));
                meeting = meeting.into_iter().chain(whole).min();
            }
        });
    }
    let Some((.., middle)) = meeting else { return Ok(Vec::new()) };
    let mut path = Vec::from_iter(forward.back_from(middle).map(|(node, step)| (node, step.cost)).chain([(from, 0.0)]));
    path.reverse();
    let mut cost = forward.steps[&middle].cost;
    for (_, step) in backward.back_from(middle) {
        cost += step.weight;
        path.push((step.from, cost));
    }
    Ok(path)
}
