//! The graph functions answer as a plain model does, wherever the edges are stored.

use std::collections::{BTreeMap, BTreeSet};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::machine::Machine;
use crate::node::{Client, Running, run, seed, tiny_limits, usual_limits};
use crate::shortcuts::{answer, parameters, prepare};

const NODES: i64 = 24;

/// From, to and weight.
type Edge = (i64, i64, i64);

/// By Bellman and Ford.
fn costs(edges: &[Edge], start: i64) -> BTreeMap<i64, i64> {
    let is_node = edges.iter().any(|(from, to, _)| [*from, *to].contains(&start));
    let mut costs = BTreeMap::from_iter(is_node.then_some((start, 0)));
    for (from, to, weight) in (0..NODES).flat_map(|_| edges) {
        if let Some(cost) = costs.get(from).map(|cost| cost + weight) {
            costs.entry(*to).and_modify(|known| *known = cost.min(*known)).or_insert(cost);
        }
    }
    costs
}

fn ranks(edges: &[Edge], nodes: &BTreeSet<i64>) -> BTreeMap<i64, f64> {
    let (count, degree) = (nodes.len() as f64, |node: i64| edges.iter().filter(|edge| edge.0 == node).count() as f64);
    let mut ranks = BTreeMap::from_iter(nodes.iter().map(|node| (*node, 1.0 / count)));
    for _ in 0..150 {
        let stuck: f64 = ranks.iter().filter(|(node, _)| degree(**node) == 0.0).map(|(_, rank)| rank).sum();
        let given =
            |node| edges.iter().filter(|edge| edge.1 == node).map(|edge| ranks[&edge.0] / degree(edge.0)).sum::<f64>();
        ranks = nodes.iter().map(|node| (*node, 0.15 / count + 0.85 * (given(*node) + stuck / count))).collect();
    }
    ranks
}

async fn pairs<T: std::str::FromStr<Err: std::fmt::Debug>>(db: &Client, query: &str) -> Vec<(i64, T)> {
    let rows = db.table(query).await.unwrap().1;
    rows.into_iter().map(|row| (row[0].parse().unwrap(), row[1].parse().unwrap())).collect()
}

async fn check(db: &Client, edges: &[Edge], random: &mut StdRng) {
    let way = |turns: &[bool]| {
        let one = |(from, to, _): &Edge| {
            Vec::from_iter(turns.iter().map(|turns| if *turns { (*to, *from, 1) } else { (*from, *to, 1) }))
        };
        Vec::from_iter(edges.iter().flat_map(one))
    };
    for (name, turns) in [("out", &[false][..]), ("in", &[true]), ("both", &[false, true])] {
        let (start, goal, hops) =
            (random.random_range(0..NODES), random.random_range(0..NODES), random.random_range(0..5));
        let mut near = costs(&way(turns), start);
        near.retain(|_, own| *own <= hops);
        let found = pairs(db, &format!("SELECT * FROM graph::reach('e', {start}, {hops}, '{name}')")).await;
        assert_eq!((found.len(), BTreeMap::from_iter(found)), (near.len(), near), "{name} from {start}");

        for (weight, edges) in [(", 'w'", edges), ("", &way(&[false]))] {
            let query = format!("SELECT node, cost::int FROM graph::path('e', {start}, {goal}{weight}) ORDER BY step");
            let path: Vec<(i64, i64)> = pairs(db, &query).await;
            let ends = costs(edges, start).get(&goal).map(|cost| [(start, 0), (goal, *cost)]);
            assert_eq!(path.first().zip(path.last()).map(|(first, last)| [*first, *last]), ends);
            assert!(path.array_windows().all(|[a, b]| edges.contains(&(a.0, b.0, b.1 - a.1))), "{path:?}");
        }
    }
    let nodes = BTreeSet::from_iter(edges.iter().flat_map(|edge| [edge.0, edge.1]));
    let firsts = nodes.iter().map(|node| (*node, *costs(&way(&[false, true]), *node).keys().next().unwrap()));
    assert_eq!(pairs::<i64>(db, "SELECT * FROM graph::components('e')").await, Vec::from_iter(firsts));
    let (found, expected) = (pairs::<f64>(db, "SELECT * FROM graph::pagerank('e')").await, ranks(edges, &nodes));
    assert_eq!(found.len(), nodes.len());
    assert!(
        found.iter().map(|(node, rank)| (rank - expected[node]).abs()).sum::<f64>() < 1e-6,
        "{found:?} {expected:?}"
    );
}

#[test]
fn reach_paths_ranks_and_components_equal_those_of_a_model() {
    run(async {
        let random = &mut StdRng::seed_from_u64(seed());
        for limits in [usual_limits(), tiny_limits()] {
            let machine = Machine::new();
            let node = Running::start(&machine, limits).await.unwrap();
            let (root, mut nodes, mut edges) = (node.connect(), BTreeSet::new(), Vec::<Edge>::new());
            root.run(
                "DEFINE TABLE n (id int PRIMARY KEY); DEFINE EDGE e FROM n TO n (w int); DEFINE USER ada;
                GRANT SELECT ON n TO ada; GRANT SELECT ON e TO ada;
                DEFINE POLICY p ON n USING (id % 7 <> 3); DEFINE POLICY p ON e USING (w <> 2)",
            )
            .await;
            for upkeep in ["SELECT 1", "FLUSH", "SELECT 1", "WAIT FOR INDEXER", "FLUSH", "COMPACT", "SELECT 1"] {
                let mut any = || random.random_range(0..NODES);
                let (new_nodes, new_edges) = ([(); 12].map(|()| any()), [(); 14].map(|()| (any(), any(), any() % 5)));
                let (gone, cut) = (any(), any());
                let values = [
                    new_nodes.map(|node| format!("({node})")).join(","),
                    new_edges.map(|edge| format!("{edge:?}")).join(","),
                ];
                root.run(&format!("UPSERT INTO n VALUES {}; INSERT INTO e VALUES {}", values[0], values[1])).await;
                root.run(&format!("DELETE FROM n WHERE id = {gone}; DELETE FROM e WHERE src = {cut}; {upkeep}")).await;
                nodes.extend(new_nodes);
                nodes.remove(&gone);
                edges = edges.into_iter().chain(new_edges).filter(|edge| edge.0 != cut).collect();

                let mut counted = edges.clone();
                counted.retain(|(from, to, _)| nodes.contains(from) && nodes.contains(to));
                check(&root, &counted, random).await;
                counted.retain(|(from, to, weight)| from % 7 != 3 && to % 7 != 3 && *weight != 2);
                check(&node.connect_as("ada"), &counted, random).await;
            }
            assert!(machine.count(".graph") > 0);
            node.cut_power().await;
        }
    });
}

#[test]
fn a_prepared_path_skips_planning_and_answers_as_a_planned_one() {
    run(async {
        let node = Running::start(&Machine::new(), usual_limits()).await.unwrap();
        let root = node.connect();
        root.run(
            "DEFINE TABLE n (id int PRIMARY KEY); DEFINE EDGE e FROM n TO n (w int); DEFINE USER ada;
            INSERT INTO n SELECT value FROM range(30); GRANT SELECT ON n TO ada;
            INSERT INTO e SELECT value % 30, value * value % 29, value % 4 FROM range(70);
            DEFINE VIEW v AS SELECT * FROM graph::path('e', 2, 9)",
        )
        .await;
        let ada = node.connect_as("ada");
        let queries = [
            ("SELECT node FROM graph::path('e', $1, $2) ORDER BY step", true),
            ("SELECT p.cost AS c, * FROM graph::path('e', $2::int, $1, 'w') AS p", true),
            ("SELECT node FROM graph::path('e', $1, $2) ORDER BY step DESC", false),
            ("SELECT node AS step FROM graph::path('e', $1, $2) ORDER BY 1", false),
            ("SELECT node FROM graph::path('e', $1, $2) WHERE step > 0", false),
            ("SELECT node FROM v", false),
        ];
        let (random, prepared) = (&mut StdRng::seed_from_u64(seed()), queries.map(|(text, _)| prepare(text)));
        for change in ["SELECT 1", "GRANT SELECT ON e TO ada", "DEFINE POLICY p ON n USING (id % 5 <> 0)"] {
            root.run(change).await;
            for ((text, is_hot), prepared) in queries.iter().zip(&prepared) {
                for (round, client) in [&root, &root, &ada, &ada, &ada].into_iter().enumerate() {
                    let given = parameters(&"kk"[..prepared.parameters.len()], random);
                    let (found, is_whole) = answer(client, prepared, &given).await;
                    assert_eq!(found, answer(client, &prepare(text), &given).await.0, "{text}: {given:?}");
                    assert!(round == 0 || is_whole == (*is_hot && found.is_ok()), "{text}: {given:?}");
                }
            }
        }
        assert_eq!(root.refusal("SELECT * FROM graph::reach('e', 1, 1.5)").await, "22023");
        node.cut_power().await;
    });
}

#[test]
fn a_long_chain_is_one_component_on_several_threads() {
    run(async {
        let node = Running::start(&Machine::new(), usual_limits()).await.unwrap();
        let script = "DEFINE TABLE n (id int PRIMARY KEY); DEFINE EDGE e FROM n TO n;
            INSERT INTO n SELECT value FROM generate_series(0, 20010);
            INSERT INTO e SELECT value * 7919 % 20011, (value + 1) * 7919 % 20011 FROM generate_series(0, 20009);
            SELECT count(*), max(component), (SELECT max(step) FROM graph::path('e', 0, 20010 * 7919 % 20011))
            FROM graph::components('e')";
        assert_eq!(node.connect().run(script).await, ["20011 0 20010"]);
        node.cut_power().await;
    });
}
