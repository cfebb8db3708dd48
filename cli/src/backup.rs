//! `quire backup`, `quire restore` and `quire check`.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{AsArray, RecordBatch, StringArray};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::Int64Type;
use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use indicatif::HumanBytes;
use quire_model::names::printable;
use quire_model::{Error, Result, Timestamp, error, refuse};
use quire_store::Batches;
use quire_store::backup::{self, Copied, Findings, Piece, Place};
use quire_store::objects::{ABANDONED_AFTER, Store};
use url::Url;

use crate::arguments::{Backup, Restore};
use crate::client::Client;
use crate::print::{counted, say, warn};
use crate::progress::Bar;

/// For one call to a bucket, with its retries.
const PATIENCE: Duration = Duration::from_secs(120);
const PIECES_AHEAD: usize = 8;

/// Without any user and password.
fn shown(url: &Url) -> String {
    format!("{}://{}{}", url.scheme(), url.host_str().unwrap_or_default(), url.path())
}

/// A store that is only read is not made.
fn existing(url: &Url) -> Result<Store> {
    if url.scheme() == "file" && url.to_file_path().is_ok_and(|folder| !folder.is_dir()) {
        refuse!(BadParameter, "there is no such folder");
    }
    if url.scheme() == "file" && url.to_file_path().is_ok_and(|folder| folder.join("raft").is_dir()) {
        refuse!(BadParameter, "it is a node's folder; only its objects/ can be checked, and only a backup restored");
    }
    Store::at(url, PATIENCE)
}

fn told(Copied { time, files, bytes, held_files, faults }: Copied, began: Instant) -> String {
    faults
        .iter()
        .for_each(|fault| warn(&format!("warning: the audit is copied as it was found: {}", printable(fault))));
    let (files, held, seconds) =
        (counted(files as u64, "file"), counted(held_files as u64, "file"), began.elapsed().as_secs_f64());
    format!(
        "as of {}: copied {files} ({}) in {seconds:.2} s, and found {held} there already",
        Timestamp(time),
        HumanBytes(bytes)
    )
}

fn pieces(rows: &RecordBatch) -> Option<Vec<Piece>> {
    let [paths, sizes, pieces] = rows.columns() else { return None };
    let (paths, sizes) = (paths.as_string_opt::<i32>()?, sizes.as_primitive_opt::<Int64Type>()?);
    let pieces = pieces.as_binary_opt::<i32>()?;
    let piece = |row: usize| {
        let [start, end] = [row, row + 1].map(|row| pieces.value_offsets()[row] as usize);
        let contents = Bytes::from_owner(ScalarBuffer::<u8>::new(pieces.values().clone(), start, end - start));
        Piece { path: paths.value(row).into(), bytes: sizes.value(row) as u64, contents }
    };
    Some((0..rows.num_rows()).map(piece).collect())
}

/// Receives on a task of its own, so that the next pieces come while one is being written.
fn read_ahead(batches: Batches) -> Batches {
    let (sender, mut received) = tokio::sync::mpsc::channel(PIECES_AHEAD);
    let send = move |rows| sender.clone().reserve_owned().map_ok(|place| drop(place.send(rows)));
    let crash = tokio::spawn(batches.map(Ok).try_for_each(send)).map(|ended| ended.err().map(std::io::Error::from));
    let crash = crash.into_stream().filter_map(async |crash| Some(Err(crash?.into())));
    stream::poll_fn(move |context| received.poll_recv(context)).chain(crash).boxed()
}

pub async fn back_up(Backup { to, connect }: Backup) -> Result<()> {
    let (began, mut client) = (Instant::now(), Client::connect(&connect).await?);
    let copied = async {
        let store = Store::at(&to, PATIENCE)?;
        let place = Place::open(&store).await?;
        store.sweep(ABANDONED_AFTER)?;
        let held = Arc::new(StringArray::from(vec![Vec::from_iter(place.held()).join("\n")]));
        let bind = |_: &[String]| Ok(Some(RecordBatch::try_from_iter([("held", held as _)])?));
        let rows = read_ahead(client.run_with("BACKUP EXCEPT $1", bind).await?.rows.batches);
        let read = |rows: Result<RecordBatch>| {
            pieces(&rows?).ok_or_else(|| error!(Protocol, "the server's rows are no backup"))
        };
        place
            .fill(rows.map(read).map_ok(|pieces| stream::iter(pieces).map(Ok)).try_flatten().boxed(), &Bar::or_lines())
            .await
    };
    let copied = copied.await.map_err(|cause: Error| cause.within(shown(&to)));
    client.close().await;
    let copied = copied?;
    let has_unread = copied.held_files > 0;
    say(&format!("backed up {}", told(copied, began)))?;
    if has_unread {
        say(&format!("of those, only the lengths were compared; to verify them, run: quire check {}", shown(&to)))?;
    }
    Ok(())
}

/// Only an unfinished restore may have been there. A volume of its own has a `lost+found`.
fn objects_of_new(data: &Path) -> Result<Store> {
    let mut names = data.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    if let Some(name) = names.find(|name| name != "objects" && name != "lost+found") {
        refuse!(Exists, "the target is not empty: there is {}", data.join(name).display());
    }
    Store::of_folder(&data.join("objects"))
}

pub async fn restore(Restore { from, data, object_store }: Restore) -> Result<()> {
    let (began, source) = (Instant::now(), existing(&from).map_err(|cause| cause.within(shown(&from)))?);
    let (target, name) = match &object_store {
        Some(url) => (Store::at(url, PATIENCE), shown(url)),
        None => (objects_of_new(&data), data.display().to_string()),
    };
    let copied = async { backup::restore(&source, &target?, &Bar::or_lines()).await }.await;
    let copied = copied.map_err(|cause| cause.within(format_args!("restoring {} to {name}", shown(&from))))?;
    say(&format!("restored {}", told(copied, began)))?;
    say(&format!("start new nodes on {name}; its consumers are stopped until ALTER … CONSUMER … START"))?;
    Ok(())
}

pub async fn check(url: &Url) -> Result<()> {
    let findings = async {
        let store = existing(url)?;
        backup::check(&store, &|| quire_coordinator::archived_state(&store).boxed(), &Bar::or_lines()).await
    };
    let Findings { sound, unused, has_catalog, is_settled, faults } =
        findings.await.map_err(|cause| cause.within(shown(url)))?;
    let (files, bytes) = (counted(sound.len() as u64, "file"), HumanBytes(sound.values().sum()));
    say(&format!("verified {files} ({bytes}), and passed over {unused} that nothing refers to"))?;
    if !has_catalog {
        say("found no catalog, so a missing file could go unnoticed; a backup has one")?;
    }
    if !is_settled {
        say("the store kept changing, so its newest files may not have been verified")?;
    }
    faults.iter().try_for_each(|fault| say(&printable(fault)))?;
    match faults.first() {
        Some(first) => {
            refuse!(Damaged, "{} has {}, such as: {first}", shown(url), counted(faults.len() as u64, "fault"))
        }
        None => Ok(()),
    }
}
