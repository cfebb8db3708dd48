//! Times the search kernels in this process, and prints what it measured and found as JSON.
//!
//! Vectors are files of little-endian `f32`, sets of rows files of `u32`, and texts files of lines.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use clap::Parser;
use quire_index::text::{self, Analyzer, Query};
use quire_index::vector::{self, KERNELS, Metric, Precision};
use quire_index::{Best, Hit};
use roaring::RoaringBitmap;
use serde_json::{Value, json};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Outcome<T> = Result<T, Box<dyn Error>>;

const COUNT: usize = 10;
const METRIC: Metric = Metric::Euclidean;

#[derive(Parser)]
enum Work {
    /// Builds a vector index
    Build { vectors: PathBuf, dimensions: usize, threads: usize, index: PathBuf },
    /// Finds the nearest ten at each effort, on one thread; effort 0 is the index's default
    Nearest { index: PathBuf, dimensions: usize, queries: PathBuf, allowed: PathBuf, efforts: Vec<usize> },
    /// Finds the best ten by BM25, on one thread
    Best { texts: PathBuf, queries: PathBuf, allowed: PathBuf },
}

fn floats(path: &Path) -> Outcome<Vec<f32>> {
    let mut values = Vec::new();
    vector::decode_vector(&std::fs::read(path)?, &mut values);
    Ok(values)
}

fn rows(path: &Path) -> Outcome<RoaringBitmap> {
    let mut rows: RoaringBitmap =
        std::fs::read(path)?.as_chunks().0.iter().map(|row| u32::from_le_bytes(*row)).collect();
    rows.optimize();
    Ok(rows)
}

/// Answers every query twice, and times the second round.
fn timed<Q>(queries: &[Q], mut answer: impl FnMut(&Q) -> Vec<Hit<u32>>) -> Value {
    let found = Vec::from_iter(queries.iter().map(|query| Vec::from_iter(answer(query).iter().map(|hit| hit.id))));
    let started = Instant::now();
    queries.iter().for_each(|query| drop(std::hint::black_box(answer(query))));
    json!({"seconds": started.elapsed().as_secs_f64(), "found": found})
}

fn nearest(index: &Path, queries: &[&[f32]], allowed: &RoaringBitmap, efforts: &[usize]) -> Outcome<Value> {
    let file = Bytes::from(std::fs::read(index)?);
    let slice = |range: std::ops::Range<u64>| &file[range.start as usize..range.end as usize];
    let place = vector::FORMAT.locate_directory(&file, "the index")?;
    let directory = vector::Directory::decode(file.slice_ref(slice(place.clone())), place.end, METRIC, "the index")?;
    let mut vector = Vec::new();
    let runs = efforts.iter().map(|effort| {
        timed(queries, |query| {
            let (distance, mut best) = (METRIC.from(query), Best::new(COUNT, false));
            for row in
                directory.shortlist(query, allowed, COUNT, Precision::Approximate((*effort > 0).then_some(*effort))).0
            {
                vector::decode_vector(slice(directory.locate(row)), &mut vector);
                best.offer(-distance(&vector), row);
            }
            best.finish()
        })
    });
    Ok(json!({"runs": Vec::from_iter(runs), "memory_bytes": directory.memory_bytes(), "instructions": KERNELS.name}))
}

fn best(texts: &str, queries: &str, allowed: &RoaringBitmap) -> Value {
    let analyzer = Arc::new(Analyzer::default());
    let mut builder = text::Builder::new(analyzer.clone(), None);
    texts.lines().for_each(|text| builder.push(Some(text)));
    let (index, queries) =
        (builder.in_memory(), Vec::from_iter(queries.lines().map(|text| Query::parse(&analyzer, text))));
    timed(&queries, |query| {
        let (found, mut best) = (index.find(query), Best::new(COUNT, false));
        found.best(&found.tally(allowed).scorer(), allowed, &mut best);
        best.finish()
    })
}

fn main() -> Outcome<()> {
    let measured = match Work::parse() {
        Work::Build { vectors, dimensions, threads, index } => {
            let (values, started) = (floats(&vectors)?, Instant::now());
            let file = vector::build(
                METRIC,
                dimensions,
                &Vec::from_iter(values.chunks(dimensions).map(Some)),
                threads,
                &|| false,
            )?;
            let seconds = started.elapsed().as_secs_f64();
            std::fs::write(index, file)?;
            json!({"seconds": seconds})
        }
        Work::Nearest { index, dimensions, queries, allowed, efforts } => {
            nearest(&index, &Vec::from_iter(floats(&queries)?.chunks(dimensions)), &rows(&allowed)?, &efforts)?
        }
        Work::Best { texts, queries, allowed } => {
            best(&std::fs::read_to_string(texts)?, &std::fs::read_to_string(queries)?, &rows(&allowed)?)
        }
    };
    println!("{measured}");
    Ok(())
}
