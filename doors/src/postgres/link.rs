//! A connection's messages, in and out. Memory follows the bytes that have come, not the length that is announced.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bytes::{Buf, BytesMut};
use futures::FutureExt;
use pgwire::messages::response::ErrorResponse;
use pgwire::messages::{DecodeContext, Message, PgWireFrontendMessage as Frontend, ProtocolVersion};
use quire_model::{Code, Error, Result, error, limits};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::port::Socket;

const READ_BYTES: usize = 8 << 10;
/// Output is sent when there is this much, and no more input than this is read ahead of a running statement.
const BUFFER_BYTES: usize = 64 << 10;
/// For the end of a connection whose input is not being read.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A lone client that answers within this is polled for as long, since waking an idle core can cost as much as a short
/// statement. Among several, polling would only take time from the others.
const QUICK: Duration = Duration::from_micros(150);
/// Of a message that holds no statement and no value.
pub(super) const SHORT_MESSAGE_BYTES: usize = 10_000;
/// A message's kind, and its length.
const HEAD_BYTES: usize = 5;

/// How many times any connection has waited for its client.
static WAITS: AtomicU64 = AtomicU64::new(0);

pub(super) struct Link {
    pub socket: Socket,
    input: BytesMut,
    pub output: BytesMut,
    /// Whether the connection cannot go on.
    pub is_broken: bool,
    /// The first byte of the last message.
    pub last_kind: u8,
    /// The number of its last wait for the client, if that was [`QUICK`].
    quick_wait: Option<u64>,
}

/// What the body of each kind of message holds: `s` text that ends with a NUL; `1` and `4` so many bytes; `h`, `o` and
/// `v` a count, and then as many formats, types or values; `*` anything.
fn layout(kind: u8) -> Option<&'static str> {
    Some(match kind {
        b'Q' | b'f' => "s",
        b'P' => "sso",
        b'B' => "sshvh",
        b'D' | b'C' => "1s",
        b'E' => "s4",
        b'H' | b'S' | b'X' | b'c' => "",
        b'd' => "*",
        _ => return None,
    })
}

/// `None` if the body is not laid out so, and otherwise whether its text is UTF-8. `pgwire` checks neither.
fn check(mut body: &[u8], layout: &str) -> Option<bool> {
    let mut is_utf8 = true;
    for part in layout.chars() {
        let bytes = match part {
            's' => {
                let text = &body[..body.iter().position(|byte| *byte == 0)?];
                is_utf8 &= str::from_utf8(text).is_ok();
                text.len() + 1
            }
            'h' => 2 * usize::from(body.try_get_u16().ok()?),
            'o' => 4 * usize::from(body.try_get_u16().ok()?),
            'v' => {
                (0..body.try_get_u16().ok()?).try_for_each(|_| take_value(&mut body).map(drop))?;
                0
            }
            '*' => body.len(),
            digit => digit.to_digit(10)? as usize,
        };
        body.split_off(..bytes)?;
    }
    body.is_empty().then_some(is_utf8)
}

/// A length and as many bytes, or -1 for NULL. `None` if they are not all there.
pub(super) fn take_value<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match bytes.try_get_i32().ok()? {
        -1 => Some(None),
        length => bytes.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}

/// A NUL would end the text, and make the rest of it another part of the message.
pub(super) fn without_nul(text: &str) -> String {
    text.replace('\0', "\\0")
}

impl Link {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            input: BytesMut::new(),
            output: BytesMut::new(),
            is_broken: false,
            last_kind: 0,
            quick_wait: None,
        }
    }

    pub fn broken(&mut self, cause: Error) -> Error {
        self.is_broken = true;
        cause
    }

    fn lost(&mut self) -> Error {
        self.broken(error!(ConnectionLost, "the client has left"))
    }

    async fn fill(&mut self) -> Result<()> {
        self.input.reserve(READ_BYTES.max(self.input.len().min(1 << 20)));
        match self.socket.read_buf(&mut self.input).await {
            Ok(1..) => Ok(()),
            _ => Err(self.lost()),
        }
    }

    /// As [`Link::fill`], between two messages. Any other task or thread that has work goes first.
    async fn await_client(&mut self) -> Result<()> {
        let (began, number) = (Instant::now(), WAITS.fetch_add(1, Ordering::Relaxed) + 1);
        let is_polled = self.quick_wait == Some(number - 1);
        self.quick_wait = Some(number);
        while is_polled && WAITS.load(Ordering::Relaxed) == number && began.elapsed() < QUICK {
            if let Some(filled) = self.fill().now_or_never() {
                return filled;
            }
            std::thread::yield_now();
            tokio::task::yield_now().await;
        }
        self.fill().await.map(|()| self.quick_wait = (began.elapsed() < QUICK).then_some(number))
    }

    /// Returns only if the client leaves. What it sends meanwhile is kept.
    pub async fn left(&mut self) {
        while self.input.len() < BUFFER_BYTES {
            if self.fill().await.is_err() {
                return;
            }
        }
        while !self.socket.has_closed().await {
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    /// Whether the client asks for nothing else to be run before its next `Sync`.
    pub async fn is_sync_next(&mut self) -> Result<bool> {
        if self.input.is_empty() {
            self.fill().await?;
        }
        let mut ahead = &self.input[..];
        while let [b'H' | b'C', a, b, c, d, ..] = ahead {
            ahead = ahead.get(1 + u32::from_be_bytes([*a, *b, *c, *d]) as usize..).unwrap_or_default();
        }
        Ok(ahead.starts_with(b"S"))
    }

    /// Whether the next message has come whole.
    pub fn has_message(&self) -> bool {
        self.input.len() >= HEAD_BYTES && self.input.len() > (&self.input[1..]).get_u32() as usize
    }

    /// One whole message. `limit` gives the most bytes for its kind, or `None` if that has no place here.
    pub async fn frame(&mut self, limit: impl Fn(u8) -> Option<usize>) -> Result<BytesMut> {
        while self.input.len() < HEAD_BYTES {
            self.fill().await?;
        }
        let (kind, length) = (self.input[0], (&self.input[1..]).get_u32() as usize);
        match limit(kind) {
            None => {
                return Err(self.broken(error!(
                    Protocol,
                    "a message of kind {:?} has no place here",
                    char::from(kind)
                )));
            }
            Some(_) if length < HEAD_BYTES - 1 => return Err(self.broken(error!(Protocol, "a message has no length"))),
            Some(most) if length > most => {
                return Err(self.broken(error!(Limit, "a message of its kind is at most {most} bytes, not {length}")));
            }
            Some(_) => self.last_kind = kind,
        }
        while self.input.len() <= length {
            self.fill().await?;
        }
        let frame = self.input.split_to(length + 1);
        if length > 16 * BUFFER_BYTES {
            // The large buffer then goes with the message.
            self.input = self.input.as_ref().into();
        }
        Ok(frame)
    }

    pub async fn next(&mut self) -> Result<Frontend> {
        if self.input.is_empty() {
            self.await_client().await?;
        }
        let limit = |kind| {
            layout(kind).map(|_| if b"QPBd".contains(&kind) { limits::MESSAGE_BYTES } else { SHORT_MESSAGE_BYTES })
        };
        let mut frame = self.frame(limit).await?;
        let mut context = DecodeContext::new(ProtocolVersion::PROTOCOL3_0);
        (context.awaiting_frontend_ssl, context.awaiting_frontend_startup) = (false, false);
        let message = match layout(frame[0]).and_then(|layout| check(&frame[HEAD_BYTES..], layout)) {
            Some(true) => Frontend::decode(&mut frame, &context).ok().flatten(),
            Some(false) => return Err(error!(BadEncoding, "the message's text is not UTF-8")),
            None => None,
        };
        let kind = char::from(self.last_kind);
        message.ok_or_else(|| self.broken(error!(Protocol, "a message of kind {kind:?} is malformed")))
    }

    pub fn send(&mut self, message: impl Message) {
        let start = self.output.len();
        if message.encode(&mut self.output).is_err() {
            self.output.truncate(start);
            self.is_broken = true;
        }
    }

    pub fn send_error(&mut self, refusal: &Error) {
        let severity = if self.is_broken { "FATAL" } else { "ERROR" };
        let fields = [(b'S', severity), (b'V', severity), (b'C', refusal.code.sqlstate())];
        let mut fields = Vec::from(fields.map(|(kind, text)| (kind, text.to_owned())));
        fields.push((b'M', without_nul(&refusal.to_string())));
        // By this name, drivers know to prepare the statement again.
        let is_stale = refusal.code == Code::NotSupported && refusal.message.starts_with(super::prepared::STALE);
        fields.extend(is_stale.then(|| (b'R', "RevalidateCachedQuery".into())));
        self.send(ErrorResponse::new(fields));
    }

    /// Waits for the client to take the output, if there is much of it.
    pub async fn make_way(&mut self) -> Result<()> {
        if self.output.len() >= BUFFER_BYTES { self.flush().await } else { Ok(()) }
    }

    pub async fn flush(&mut self) -> Result<()> {
        let is_large = self.output.len() > 16 * BUFFER_BYTES;
        let sent = self.socket.write_all_buf(&mut self.output).await;
        if is_large {
            self.output = BytesMut::new();
        }
        sent.and(self.socket.flush().await).map_err(|_| self.lost())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_body_fits_its_layout() {
        let bind = b"p\0s\0\0\x01\0\x01\0\x02\xff\xff\xff\xff\0\0\0\x01x\0\0";
        assert_eq!(check(bind, "sshvh"), Some(true));
        assert!((0..bind.len()).all(|end| check(&bind[..end], "sshvh").is_none()));
        assert_eq!(check(&[&bind[..], b"more"].concat(), "sshvh"), None);
        assert_eq!(check(b"\xff\0", "s"), Some(false));
    }
}
