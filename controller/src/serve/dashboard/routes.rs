//! What each path answers.

use std::num::NonZeroU32;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query as Asked, Request, State};
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, RETRY_AFTER, X_CONTENT_TYPE_OPTIONS};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use oneburst_appliance::clock;
use tokio::time::Instant;

use super::data::Shared;
use super::selection::{Query, Selection};
use super::view::{Labels, View};
use super::{access, metrics, page};
use crate::health::Status;
use crate::store::{self, events};

const MAX_REQUESTS_PER_SECOND: NonZeroU32 = NonZeroU32::new(50).unwrap();
/// However many are watching, Slurm is asked for the names of jobs no more often.
const VIEW_MAX_AGE: Duration = Duration::from_secs(2);
const LABELS_TIMEOUT: Duration = Duration::from_secs(3);
const POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'self'; frame-ancestors 'none'";

struct Routes {
    data: Arc<Shared>,
    token: Option<String>,
    latest: tokio::sync::Mutex<Latest>,
    rate_limiter: DefaultDirectRateLimiter,
}

#[derive(Default)]
struct Latest {
    view: Option<(Instant, Arc<View>)>,
    labels: Labels,
}

pub fn router(data: Arc<Shared>, token: Option<String>) -> Router {
    let rate_limiter = RateLimiter::direct(Quota::per_second(MAX_REQUESTS_PER_SECOND));
    let routes = Arc::new(Routes { data, token, latest: Default::default(), rate_limiter });
    let asset = |kind: &'static str, text: &'static str| get(move || async move { ([(CONTENT_TYPE, kind)], text) });
    Router::new()
        .route("/", get(show_page))
        .route("/page.css", asset("text/css", include_str!("assets/page.css")))
        .route("/page.js", asset("text/javascript", include_str!("assets/page.js")))
        .route("/api/v1/cluster", get(show_json))
        .route("/healthz", get(show_health))
        .route("/metrics", get(show_metrics))
        .layer(middleware::from_fn_with_state(Arc::clone(&routes), guard))
        .with_state(routes)
}

async fn guard(State(routes): State<Arc<Routes>>, request: Request, next: Next) -> Response {
    let response = match access::refusal(request.headers(), routes.token.as_deref()) {
        Some(refusal) => refusal,
        None if routes.rate_limiter.check().is_err() => {
            let limit = format!("The dashboard answers {MAX_REQUESTS_PER_SECOND} requests a second at most.\n");
            (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, "1")], limit).into_response()
        }
        None => next.run(request).await,
    };
    let headers = [(CONTENT_SECURITY_POLICY, POLICY), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")];
    (headers, response).into_response()
}

async fn show_page(
    State(routes): State<Arc<Routes>>,
    query: Asked<Query>,
) -> Result<Html<String>, (StatusCode, String)> {
    page::render(&Selection::of(&*routes.view().await, &query)).map(Html).map_err(failure)
}

async fn show_json(State(routes): State<Arc<Routes>>, query: Asked<Query>) -> Response {
    Json(Selection::of(&*routes.view().await, &query)).into_response()
}

async fn show_health(State(routes): State<Arc<Routes>>) -> impl IntoResponse {
    let status = Status::of(routes.data.lock().report.clone(), clock::wall());
    (if status.healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, format!("{}\n", status.verdict()))
}

async fn show_metrics(State(routes): State<Arc<Routes>>) -> impl IntoResponse {
    let text = metrics::render(&routes.data.lock(), clock::wall());
    text.map(|text| ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], text)).map_err(failure)
}

fn failure(error: impl std::fmt::Display) -> (StatusCode, String) {
    (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n"))
}

impl Routes {
    async fn view(&self) -> Arc<View> {
        let mut latest = self.latest.lock().await;
        if let Some((_, view)) = latest.view.as_ref().filter(|(at, _)| at.elapsed() < VIEW_MAX_AGE) {
            return Arc::clone(view);
        }
        let labels = match store::attachment::slurm() {
            Ok(slurm) => slurm.with_limit(LABELS_TIMEOUT).public_labels().await.ok(),
            Err(_) => None,
        };
        latest.labels.are_current = labels.is_some();
        if let Some(labels) = labels {
            latest.labels.by_job = labels;
        }
        let events = events::latest(Path::new(store::DIR), usize::MAX);
        let view = View::of(&self.data.lock(), &latest.labels, events, clock::wall());
        Arc::clone(&latest.view.insert((Instant::now(), view.into())).1)
    }
}

#[cfg(test)]
mod tests {
    use hyper::service::Service;
    use hyper_util::service::TowerToHyperService;

    use super::super::data::DashboardData;
    use super::*;

    #[tokio::test]
    async fn a_flood_is_told_to_wait_and_one_without_the_token_takes_nothing_from_those_who_have_it() {
        let data = Arc::new(Shared::from(DashboardData::default()));
        let service = TowerToHyperService::new(router(data, Some("secret".to_owned())));
        let ask = async |token: &str| {
            let request = axum::http::Request::get("/page.css").header("authorization", format!("Bearer {token}"));
            service.call(request.body(axum::body::Body::empty()).unwrap()).await.unwrap()
        };
        for _ in 0..200 {
            assert_eq!(ask("wrong").await.status(), StatusCode::UNAUTHORIZED);
        }
        for answered in 0..10_000 {
            let response = ask("secret").await;
            if response.status() != StatusCode::OK {
                assert_eq!(response.status(), StatusCode::TOO_MANY_REQUESTS);
                assert!(answered >= MAX_REQUESTS_PER_SECOND.get() && response.headers()[RETRY_AFTER] == "1");
                return;
            }
        }
        panic!("no request was refused");
    }
}
