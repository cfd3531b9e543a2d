//! Whom a connection belongs to, and how a driver signs in.

use std::net::IpAddr;

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, Document, doc};

use super::Service;
use super::command::{Command, Fields};
use crate::access::rules::{self, Rule};
use crate::access::scram::{Challenge, ClientFirst, MECHANISM};
use crate::error::{Code, Result};
use crate::operations::{Caller, sign_in};

pub struct Session {
    /// With the context and the cursors of whoever has signed in.
    pub service: Service,
    address: IpAddr,
    conversation: Option<Conversation>,
}

enum Conversation {
    Challenged {
        challenge: Box<Challenge>,
        caller: Caller,
        skips_empty_exchange: bool,
    },
    /// An older driver still has an empty message to send.
    Proved(Caller),
}

impl Session {
    pub fn new(service: Service, address: IpAddr) -> Self {
        Self { service, address, conversation: None }
    }

    pub fn must_sign_in(&self) -> bool {
        let cx = &self.service.cx;
        cx.rights.are_checked() && cx.rights.user_name().is_none()
    }

    pub fn admit(&self, command: Command<'_>) -> Result<()> {
        let cx = &self.service.cx;
        let name = command.fields.name;
        let rule = rules::of_command(name);
        cx.rights.confirm(rule)?;
        let Rule::Database(right) = rule else { return cx.rights.admit(rule) };
        // These two commands are sent to `admin`, and name their own database.
        let names_it =
            ["enableSharding", "shardCollection"].iter().any(|it| it.eq_ignore_ascii_case(name));
        let named = command.fields.get(name).and_then(Bson::as_str).filter(|_| names_it);
        let database = named.and_then(|it| it.split('.').next()).unwrap_or(command.database);
        cx.rights.allow_database(right, database)
    }

    pub async fn start_sign_in(&mut self, command: Command<'_>) -> Result<Document> {
        self.conversation = None;
        let refuse = |why: &str| Err(Code::AuthenticationFailed.error(why));
        if !self.service.cx.rights.are_checked() {
            return refuse("this cluster has no --auth; take the credentials out of the URI");
        } else if command.fields.text("mechanism")? != Some(MECHANISM) {
            return refuse("that mechanism is not supported; use authMechanism=SCRAM-SHA-256");
        }
        let Some(client_first) = ClientFirst::parse(payload(command.fields)) else {
            return refuse("the payload is not SCRAM's first message; use a MongoDB driver");
        };
        let options = command.fields.nested("options")?;
        let skips_empty_exchange =
            options.map_or(Ok(false), |it| it.is_set("skipEmptyExchange"))?;
        let (verifier, caller) = sign_in::verifier_of(&self.service.cx, &client_first.name).await;
        let (challenge, message) = client_first.challenge(verifier);
        let challenge = Box::new(challenge);
        self.conversation =
            Some(Conversation::Challenged { challenge, caller, skips_empty_exchange });
        Ok(step(message, false))
    }

    pub async fn continue_sign_in(&mut self, command: Command<'_>) -> Result<Document> {
        let (message, caller, is_done) = match self.conversation.take() {
            Some(Conversation::Challenged { challenge, caller, skips_empty_exchange }) => {
                let attempt = sign_in::begin(&self.service.cx, self.address).await?;
                let proof = challenge
                    .verify(payload(command.fields))
                    .ok_or_else(sign_in::wrong_password)?;
                attempt.succeed();
                (proof, caller, skips_empty_exchange)
            }
            Some(Conversation::Proved(caller)) => (String::new(), caller, true),
            None => {
                let why = "no sign-in is under way; begin with saslStart";
                return Err(Code::AuthenticationFailed.error(why));
            }
        };
        match is_done {
            true => self.set_caller(caller),
            false => self.conversation = Some(Conversation::Proved(caller)),
        }
        Ok(step(message, is_done))
    }

    pub fn log_out(&mut self) -> Document {
        if self.service.cx.rights.are_checked() {
            self.set_caller(Caller::Anonymous);
        }
        Document::new()
    }

    fn set_caller(&mut self, caller: Caller) {
        let service = &mut self.service;
        service.cx = service.cx.on_behalf_of(caller);
        service.cursors = service.cursors.of(service.cx.rights.user_name());
    }
}

/// Anything but text is as wrong as an empty one.
fn payload(fields: Fields<'_>) -> &str {
    match fields.get("payload") {
        Some(Bson::Binary(binary)) => std::str::from_utf8(&binary.bytes).unwrap_or_default(),
        _ => "",
    }
}

fn step(message: String, is_done: bool) -> Document {
    let payload = Binary { subtype: BinarySubtype::Generic, bytes: message.into() };
    doc! { "conversationId": 1, "done": is_done, "payload": payload }
}
