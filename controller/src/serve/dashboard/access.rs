//! Who may see the dashboard.

use std::net::IpAddr;

use axum::http::header::{AUTHORIZATION, HOST, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use subtle::ConstantTimeEq;

/// The page's script sends it.
const REFRESH_HEADER: &str = "x-refresh";

pub fn refusal(headers: &HeaderMap, token: Option<&str>) -> Option<Response> {
    match token {
        Some(token) if !offered(headers).is_some_and(|offer| offer.ct_eq(token.as_bytes()).into()) => {
            let advice = "Give the dashboard's token, as a bearer token or as the password of any user name.\n";
            // A challenge would have the browser hold the page's own refresh back, behind a dialogue.
            let challenge =
                (!headers.contains_key(REFRESH_HEADER)).then_some([(WWW_AUTHENTICATE, "Basic realm=\"oneburst\"")]);
            Some((StatusCode::UNAUTHORIZED, challenge, advice).into_response())
        }
        // Any web site can point a name of its own at 127.0.0.1, and so reach a tunnel from its visitor's browser.
        None if !is_for_loopback(headers) => {
            Some((StatusCode::FORBIDDEN, "Without a token, the dashboard answers only as localhost.\n").into_response())
        }
        _ => None,
    }
}

fn offered(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, value) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(value.trim().into()),
        "basic" => Some(STANDARD.decode(value.trim()).ok()?.splitn(2, |byte| *byte == b':').nth(1)?.into()),
        _ => None,
    }
}

fn is_for_loopback(headers: &HeaderMap) -> bool {
    headers.get(HOST).is_none_or(|host| {
        Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
            let host = authority.host().trim_matches(['[', ']']);
            host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
        })
    })
}
