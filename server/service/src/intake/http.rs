//! The body of an HTTP request, which its handler gets whole and plain.

use axum::body::Body;
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use pteron_pool::Result;

use super::{Allowance, Encoding, Sender};
use crate::http::JSON_LENGTH;

pub(crate) async fn read(
    headers: &mut HeaderMap,
    sender: &mut Sender,
    mut allowance: Allowance,
) -> Result<Body> {
    let encoding = Encoding::read(headers.remove(CONTENT_ENCODING))?;
    let length = sender.declared_length();
    if let Some(length) = length {
        allowance.check_size("the request", length)?;
        allowance.cover(length)?;
    }

    let json_length = (headers.get(JSON_LENGTH)).and_then(|text| text.to_str().ok()?.parse().ok());
    let mut bytes = allowance.gather(sender, length, json_length).await?;
    if let Some(encoding) = encoding.filter(|_| !bytes.is_empty()) {
        bytes = encoding.inflate(&bytes, &mut allowance).await?.into();
        headers.insert(CONTENT_LENGTH, bytes.len().into());
    }
    Ok(bytes.into())
}
