//! Marks the failures that S3's documentation says to try again, and that the client would give up on.
//!
//! The client tries again after a status of 5xx, 408 or 429, and after a request that was never sent. Every request of
//! ours can be repeated: a conditional put that meets its own first try finds its own bytes.

use async_trait::async_trait;
use http::StatusCode;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};

/// The codes of the passing errors that S3 sends with a status of 400 or 409.
const PASSING_ERRORS: [&str; 4] =
    ["RequestTimeout", "IncompleteBody", "ConditionalRequestConflict", "OperationAborted"];

#[derive(Debug)]
pub(super) struct RetryingConnector;

impl HttpConnector for RetryingConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(RetryingService(ReqwestConnector::default().connect(options)?)))
    }
}

#[derive(Debug)]
struct RetryingService(HttpClient);

#[async_trait]
impl HttpService for RetryingService {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let response = self.0.execute(request).await.map_err(to_be_retried)?;
        if ![StatusCode::BAD_REQUEST, StatusCode::CONFLICT].contains(&response.status()) {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let body = body.bytes().await.map_err(to_be_retried)?;
        let text = String::from_utf8_lossy(&body);
        match PASSING_ERRORS.into_iter().find(|code| text.contains(&format!("<Code>{code}</Code>"))) {
            Some(code) => Err(to_be_retried(std::io::Error::other(format!("the server answers {code}")))),
            None => Ok(HttpResponse::from_parts(head, body.into())),
        }
    }
}

fn to_be_retried(error: impl std::error::Error + Send + Sync + 'static) -> HttpError {
    HttpError::new(HttpErrorKind::Request, error)
}
