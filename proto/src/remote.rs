//! A role in another process.

use bytes::Bytes;
use prost::Message;

use crate::Refusal;

/// Takes an encoded request to a method, such as `/quire.Writer/Head`, and brings back the encoded reply.
#[async_trait::async_trait]
pub trait Transport: Send + Sync + 'static {
    /// A request that may have arrived and got no reply is `40003`.
    async fn call(&self, path: &'static str, request: Bytes) -> Result<Bytes, Refusal>;
}

/// Has every service's methods.
pub struct Remote(pub Box<dyn Transport>);

pub(crate) fn encoded(message: &impl Message) -> Bytes {
    message.encode_to_vec().into()
}

pub(crate) fn decoded<M: Message + Default>(bytes: Bytes) -> Result<M, Refusal> {
    M::decode(bytes)
        .map_err(|cause| Refusal { sqlstate: "08P01".into(), message: format!("a peer's message: {cause}") })
}

pub fn unknown(path: &str) -> Refusal {
    Refusal { sqlstate: "0A000".into(), message: format!("this node has no method {path}") }
}
