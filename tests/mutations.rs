//! Whatever a parser is given, it ends with an answer or an error: no panic, no hang and no huge allocation.
//!
//! Stored things are sealed again after they are changed, so that the decoder behind the checksum is reached. With
//! `QUIRE_MUTATION_SECONDS`, each test runs for that long. `QUIRE_TEST_SEED` picks other cases.

mod in_node;

use std::backtrace::Backtrace;
use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, Int64Array};
use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use quire_index::vector::{Metric, Precision};
use quire_index::{Best, Keys, graph, key_index, text, value_index, vector};
use quire_model::envelope::{CHECKSUM_BYTES, Format, HEADER_BYTES};
use quire_model::{Result, error};
use quire_query::syntax;
use quire_store::bitmaps::positions;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::node::seed;

const STACK_BYTES: usize = 64 << 20;
const PATIENCE: Duration = Duration::from_secs(60);
/// Of the whole process, during one case.
const MAX_GROWTH_BYTES: usize = 2 << 30;
/// The thread's name, the place and the message. A node catches most of its panics, so only a hook sees them all.
static PANICS: Mutex<Vec<[String; 3]>> = Mutex::new(Vec::new());

struct Case {
    /// Which of the sound inputs it was made from.
    source: usize,
    bytes: Bytes,
    told: String,
}

/// All but those of Arrow's decoder, which `ipc::guarded` makes errors of.
fn note_panics() {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| match std::thread::current().name() {
        Some(name) if name.starts_with("mutated ") => {
            let backtrace = Backtrace::force_capture().to_string();
            if backtrace.contains("guarded") {
                return;
            }
            let place = panic.location().map(ToString::to_string).unwrap_or_default();
            PANICS.lock().push([name.into(), place, format!("{panic}\n{backtrace}")]);
        }
        _ => usual(panic),
    }));
}

/// Tries the cases, and then fails with the first case for each place that panicked.
fn hunt(target: &str, cases: u64, make: impl Fn(&mut StdRng) -> Case, attempt: impl Fn(&Case) -> Result<()> + Sync) {
    static HOOK: Once = Once::new();
    HOOK.call_once(note_panics);
    let seconds = std::env::var("QUIRE_MUTATION_SECONDS").ok().map(|seconds| seconds.parse::<u64>().unwrap());
    let (seed, name, started) = (seed(), format!("mutated {target}"), Instant::now());
    let (mut random, mut found) = (StdRng::seed_from_u64(seed), BTreeMap::new());
    let memory = || memory_stats::memory_stats().map_or(0, |used| used.physical_mem);
    let mut number = 0;
    while seconds.map_or(number < cases, |all| started.elapsed().as_secs() < all) {
        let (case, attempt) = (&make(&mut random), &attempt);
        let told = format!("QUIRE_TEST_SEED={seed}, {name}, case {number}: {}", case.told);
        std::thread::scope(|scope| {
            let ((running, ended), begun, before) = (channel::<()>(), Instant::now(), memory());
            let builder = std::thread::Builder::new().name(name.clone()).stack_size(STACK_BYTES);
            let work = builder.spawn_scoped(scope, move || drop((running, attempt(case)))).unwrap();
            while ended.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout) {
                if begun.elapsed() > PATIENCE || memory() > before + MAX_GROWTH_BYTES {
                    // Nothing less stops a thread.
                    _ = writeln!(std::io::stderr(), "a hang or a huge allocation: {told}\nbefore it: {found:#?}");
                    std::process::exit(1);
                }
            }
            drop(work.join());
        });
        for [_, place, message] in PANICS.lock().extract_if(.., |panic| panic[0] == name) {
            found.entry(place).or_insert_with(|| format!("{told}\n{message}"));
        }
        number += 1;
    }
    println!("{name}: {number} cases");
    assert!(found.is_empty(), "{}", Vec::from_iter(found.into_values()).join("\n\n"));
}

/// Changes a few bytes of an envelope's payload, and seals it again.
fn resealed(source: usize, sealed: &[u8], may_resize: bool, random: &mut StdRng) -> Case {
    const EDGES: [&[u8]; 6] = [&[0], &[1], &[0x7f], &[0x80], &[0xff; 4], &[0xff, 0xff, 0xff, 0xff, 0x0f]];
    let format = Format { magic: sealed[..4].try_into().unwrap(), version: (&sealed[4..]).get_u32_le() };
    let (mut body, mut told) = (sealed[HEADER_BYTES..sealed.len() - CHECKSUM_BYTES].to_vec(), String::new());
    for _ in 0..random.random_range(1..4) {
        let (at, from) = (random.random_range(0..body.len()), random.random_range(0..body.len()));
        let new: Vec<u8> = match random.random_range(0..4) {
            0 => vec![body[at] ^ (1u8 << random.random_range(0..8u32))],
            1 => vec![random.random()],
            2 => EDGES.choose(random).unwrap().to_vec(),
            _ => body[from..].iter().copied().take(random.random_range(1..9)).collect(),
        };
        let old = if may_resize && random.random_bool(0.1) { random.random_range(0..16) } else { new.len() };
        let end = body.len().min(at + old);
        told += &format!("payload[{at}..{end}] = {new:02x?}; ");
        body.splice(at..end, new.into_iter().take(if may_resize { usize::MAX } else { end - at }));
    }
    Case { source, bytes: format.seal(&[&body]).into(), told: format!("of input {source}, {told}") }
}

fn piece(file: &Bytes, range: Range<u64>) -> Result<Bytes> {
    let within = file.get(range.start as usize..range.end as usize);
    within.map(Bytes::copy_from_slice).ok_or_else(|| error!(Damaged, "a read is outside its file"))
}

fn numbers(count: i64, each: impl Fn(i64) -> i64) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values((0..count).map(each)))
}

#[test]
fn statements_never_panic() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/sql")).unwrap();
    let mut scripts = Vec::from_iter(folder.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()));
    scripts.sort();
    let mut sound: Vec<Vec<&str>> = Vec::new();
    for record in scripts.iter().flat_map(|script| script.split("\n\n")) {
        let head = record.lines().find(|line| line.starts_with("statement") || line.starts_with("query"));
        let Some((_, rest)) = head.and_then(|head| record.split_once(head)) else { continue };
        sound.push(rest.split("\n----").next().unwrap().split_inclusive(|c: char| !c.is_alphanumeric()).collect());
    }
    sound.retain(|tokens| !tokens.is_empty());
    let odd =
        ["'", "\"", "(", ")", "[", ";", "$", "$$", "--", "/*", "\\", "\0", "\r", "é", "𝄞", "99999999999999999999"];
    let make = |random: &mut StdRng| {
        let mut tokens = sound.choose(random).unwrap().clone();
        for _ in 0..random.random_range(1..4) {
            let at = random.random_range(0..=tokens.len());
            let end = tokens.len().min(at + random.random_range(0..3usize));
            let new = match random.random_range(0..8) {
                0 | 1 => Vec::new(),
                2 => vec![*odd.choose(random).unwrap()],
                3 => tokens[at..end].repeat(random.random_range(2..200)),
                _ => vec![*sound.choose(random).unwrap().choose(random).unwrap()],
            };
            tokens.splice(at..end, new);
        }
        let mut bytes = tokens.concat().into_bytes();
        let at = random.random_range(0..=bytes.len());
        match random.random_range(0..8) {
            0 => bytes.truncate(at),
            1 => bytes.insert(at, random.random()),
            _ => {}
        }
        Case { source: 0, told: format!("{:?}", String::from_utf8_lossy(&bytes)), bytes: bytes.into() }
    };
    hunt("statements", 2000, make, |case| {
        let text = String::from_utf8_lossy(&case.bytes);
        syntax::split(&text).complete.into_iter().for_each(|statement| drop(syntax::parse(statement)));
        syntax::parse(&text).map(drop)
    });
}

/// Looks for each key, and gives the directory and the numbers that it came upon.
fn look_up(file: &Bytes, keys: &[Vec<u8>]) -> Result<(key_index::Directory, Vec<u32>)> {
    let directory = key_index::Directory::decode(&piece(file, key_index::FORMAT.locate_directory(file, "")?)?, "")?;
    let mut found = Vec::new();
    for key in keys {
        let Some(range) = directory.block_for(key).and_then(|block| directory.block_range(block)) else { continue };
        let mut block = key_index::Block::new(piece(file, range)?);
        if block.step()? && (block.key >= *key || block.seek(key)?) {
            found.push(block.position);
        }
        while block.step()? {}
    }
    Ok((directory, found))
}

#[test]
fn key_indexes_never_panic() {
    let keys = Keys::of(&[numbers(600, |row| row * 7919 % 1000)]).unwrap();
    let (sound, wanted) = (key_index::build(&keys).0, Vec::from_iter(keys.iter().step_by(40).map(|it| it.0.to_vec())));
    hunt("keys", 3000, |random| resealed(0, &sound, true, random), |case| look_up(&case.bytes, &wanted).map(drop));
}

#[test]
fn value_indexes_never_panic() {
    let (column, mut builder) = (numbers(200, |row| row % 7 * (row / 100)), value_index::Builder::default());
    builder.push(&column).unwrap();
    let (sound, mut wanted) = (builder.finish().unwrap(), Vec::new());
    value_index::each_key(&column.slice(100, 7), |_, key| wanted.push(key.to_vec())).unwrap();
    let make = |random: &mut StdRng| resealed(0, &sound, true, random);
    hunt("values", 3000, make, |case| {
        let (directory, found) = look_up(&case.bytes, &wanted)?;
        for number in found {
            let place = value_index::locate_length(&directory, number);
            let bitmap = value_index::locate_bitmap(place.clone(), &piece(&case.bytes, place)?);
            drop(value_index::decode_bitmap(&piece(&case.bytes, bitmap)?, "")? & positions(0..200));
        }
        Ok(())
    });
}

#[test]
fn text_indexes_never_panic() {
    let analyzer = Arc::new(text::Analyzer::new(&["lowercase".to_owned()]).unwrap());
    let mut builder = text::Builder::new(analyzer.clone(), None);
    (0..300).for_each(|row| builder.push((row % 50 > 0).then_some(&*format!("all w{} all x{}", row % 2, row % 40))));
    let (sound, allowed) = (builder.finish(), positions(0..300));
    let queries = ["all w1", "\"w1 all x3\" none", "x7 w0"].map(|query| text::Query::parse(&analyzer, query));
    let make = |random: &mut StdRng| resealed(0, &sound, true, random);
    hunt("text", 3000, make, |Case { bytes, .. }| {
        let place = text::FORMAT.locate_directory(bytes, "")?;
        let directory = Arc::new(text::Directory::decode(piece(bytes, place.clone())?, place.end, 300, "")?);
        for query in &queries {
            let mut found = text::Found { directory: directory.clone(), lists: Vec::new() };
            for place in query.terms.iter().map(|term| directory.locate(term)) {
                let (postings, positions) =
                    (piece(bytes, place.postings.clone())?, piece(bytes, place.positions.clone())?);
                found.lists.push(directory.list(&place, postings, positions, "")?);
            }
            let scorer = found.tally(&allowed).scorer();
            drop((
                found.matching(query, true, &allowed),
                found.matching(query, false, &allowed),
                found.scores(&scorer),
            ));
            found.best(&scorer, &allowed, &mut Best::new(5, false));
        }
        Ok(())
    });
}

#[test]
fn vector_indexes_never_panic() {
    // Only the larger has a graph.
    const ROWS: [u32; 2] = [20, 2100];
    let points = Vec::from_iter((0..ROWS[1]).map(|row| [(row % 50) as f32, (row / 50) as f32]));
    let vectors = Vec::from_iter(points.iter().enumerate().map(|(row, point)| (row != 3).then_some(&point[..])));
    let sound = ROWS.map(|rows| vector::build(Metric::Euclidean, 2, &vectors[..rows as usize], 1, &|| false).unwrap());
    let make = |random: &mut StdRng| {
        let source = usize::from(random.random_bool(0.2));
        resealed(source, &sound[source], true, random)
    };
    hunt("vectors", 1500, make, |Case { source, bytes, .. }| {
        let place = vector::FORMAT.locate_directory(bytes, "")?;
        let directory = vector::Directory::decode(piece(bytes, place.clone())?, place.end, Metric::Euclidean, "")?;
        directory.check_covers(&[0.0; 2], &positions(0..ROWS[*source]), "")?;
        for precision in [Precision::Exact, Precision::Approximate(None), Precision::Approximate(Some(8))] {
            for row in directory.shortlist(&[7.2, 9.1], &positions(0..ROWS[*source]), 3, precision).0 {
                vector::decode_vector(&piece(bytes, directory.locate(row))?, &mut Vec::new());
            }
        }
        Ok(())
    });
}

#[test]
fn graph_files_never_panic() {
    let edges = |count| graph::Csr::new([numbers(count, |row| row % 20), numbers(count, |row| row * 7 % 23)], false);
    let (sound, recent) = (edges(60).unwrap().encode().unwrap(), Arc::new(edges(2).unwrap()));
    let make = |random: &mut StdRng| resealed(0, &sound, true, random);
    hunt("graphs", 1500, make, |case| {
        let stored = Arc::new(graph::Csr::decode(&case.bytes, "")?);
        let mut whole = graph::Graph::new(stored.clone(), recent.clone(), Vec::new())?;
        whole.visible = graph::marked(whole.numbers(), 0..whole.numbers());
        graph::reach(&whole, 0, 9, &[graph::Way::Out, graph::Way::In], &|| false)?;
        graph::shortest_path(&whole, [0, whole.numbers() - 1], &|| false)?;
        graph::components(&whole, &|| false)?;
        graph::pagerank(&whole, &|| false)?;
        graph::Csr::merged(&[stored, recent.clone()]).map(drop)
    });
}
