//! `COPY … TO STDOUT`. Each value is written exactly, so that `COPY … FROM` reads it back.

use arrow::array::{Array, ArrayRef};
use bytes::{BufMut, BytesMut};
use pgwire::messages::copy::{CopyData, CopyDone, CopyOutResponse};
use quire_model::Result;
use quire_reader::Request;
use quire_reader::syntax::{CopyFormat, CopyKind};

use super::copy_rows::{END_MARK, ESCAPES, SIGNATURE};
use super::encode::{self, counted};
use super::results::{Column, Cursor};
use super::session::Session;

impl Session<'_> {
    pub async fn copy_out(&mut self, request: Request, format: &CopyFormat) -> Result<u64> {
        let (cancel, is_binary) = (request.cancel.clone(), format.kind == CopyKind::Binary);
        let mut cursor = Cursor::new(self.execute(request).await?, None, cancel)?;
        let width = cursor.columns.len();
        self.link.send(CopyOutResponse::new(is_binary.into(), width as i16, vec![is_binary.into(); width]));
        // Clients take each message for one row, so the binary header goes with the first.
        let (mut head, mut bare) =
            (if is_binary { [SIGNATURE, &[0; 8]].concat() } else { Vec::new() }, BytesMut::new());
        if format.has_header && !is_binary {
            for (place, column) in cursor.columns.iter().enumerate() {
                bare.extend((place > 0).then_some(format.delimiter));
                cell(&mut bare, column.name.as_bytes(), &CopyFormat { quotes_all: false, ..format.clone() });
            }
            bare.put_u8(b'\n');
            self.link.send(CopyData::new(bare.split().freeze()));
        }
        let mut write = |out: &mut BytesMut, columns: &[Column], batch: &[ArrayRef], row| {
            out.put_u8(b'd');
            counted(out, 4, |out| {
                if is_binary {
                    out.extend(head.drain(..));
                    return encode::tuple(out, columns, batch, row, &[1]);
                }
                for (place, (column, values)) in columns.iter().zip(batch).enumerate() {
                    out.extend((place > 0).then_some(format.delimiter));
                    if values.is_null(row) {
                        out.put_slice(format.null.as_bytes());
                        continue;
                    }
                    bare.clear();
                    encode::text(&mut bare, values, row, column.oid)?;
                    cell(out, &bare, format);
                }
                out.put_u8(b'\n');
                Ok(())
            })
        };
        let rows = self.send_rows(&mut cursor, None, &mut write).await?;
        if is_binary {
            self.link.send(CopyData::new([&head[..], &(-1i16).to_be_bytes()].concat().into()));
        }
        self.link.send(CopyDone::new());
        Ok(rows)
    }
}

fn cell(out: &mut BytesMut, bare: &[u8], format: &CopyFormat) {
    if format.kind == CopyKind::Csv {
        let is_special = |byte: &u8| [format.delimiter, format.quote, b'\r', b'\n'].contains(byte);
        return match format.quotes_all
            || [format.null.as_bytes(), END_MARK].contains(&bare)
            || bare.iter().any(is_special)
        {
            true => encode::quote(out, bare, format.quote, format.escape),
            false => out.put_slice(bare),
        };
    }
    for byte in bare {
        match ESCAPES.iter().find(|(_, meant)| meant == byte) {
            Some((letter, _)) => out.put_slice(&[b'\\', *letter]),
            None if *byte == format.delimiter => out.put_slice(&[b'\\', *byte]),
            None => out.put_u8(*byte),
        }
    }
}
