//! Whom a connection belongs to, and how a driver signs in.

use std::net::IpAddr;

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, Document, doc};

use super::Service;
use super::command::{Command, Fields};
use super::errors::{self, error};
use crate::access::rules::{self, Rule};
use crate::access::scram::{Challenge, Greeting, MECHANISM};
use crate::operations::{Caller, Result, wrong_password};

pub struct Session {
    /// With the operations and the cursors of whoever has signed in.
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

    pub fn is_stranger(&self) -> bool {
        let operations = &self.service.operations;
        operations.checks_rights() && operations.user_name().is_none()
    }

    pub async fn admit(&self, command: Command<'_>) -> Result<()> {
        let (operations, name) = (&self.service.operations, command.fields.name);
        let rule = rules::of_command(name);
        operations.confirm_rights(rule).await?;
        let Rule::Database(right) = rule else { return operations.admit(rule) };
        // These are sent to `admin`, and name their own database.
        let names_it =
            ["enableSharding", "shardCollection"].iter().any(|it| it.eq_ignore_ascii_case(name));
        let named = command.fields.get(name).and_then(Bson::as_str).filter(|_| names_it);
        let database = named.and_then(|it| it.split('.').next()).unwrap_or(command.database);
        operations.allow_database(right, database)
    }

    pub async fn start(&mut self, command: Command<'_>) -> Result<Document> {
        self.conversation = None;
        let refuse = |why: &str| Err(error(errors::AUTHENTICATION_FAILED, why));
        if !self.service.operations.checks_rights() {
            return refuse("this cluster has no --auth; take the credentials out of the URI");
        } else if command.fields.text("mechanism")? != Some(MECHANISM) {
            return refuse("that mechanism is not supported; use authMechanism=SCRAM-SHA-256");
        }
        let Some(greeting) = Greeting::parse(payload(command.fields)) else {
            return refuse("the payload is not SCRAM's first message; use a MongoDB driver");
        };
        let options = command.fields.nested("options")?;
        let skips_empty_exchange =
            options.map_or(Ok(false), |it| it.is_set("skipEmptyExchange"))?;
        let (verifier, caller) = self.service.operations.verifier_of(&greeting.name).await;
        let (challenge, message) = greeting.challenge(verifier);
        let challenge = Box::new(challenge);
        self.conversation =
            Some(Conversation::Challenged { challenge, caller, skips_empty_exchange });
        Ok(step(message, false))
    }

    pub async fn proceed(&mut self, command: Command<'_>) -> Result<Document> {
        let (message, caller, is_done) = match self.conversation.take() {
            Some(Conversation::Challenged { challenge, caller, skips_empty_exchange }) => {
                let attempt = self.service.operations.begin_sign_in(self.address).await?;
                let proof = challenge.settle(payload(command.fields)).ok_or_else(wrong_password)?;
                attempt.succeed();
                (proof, caller, skips_empty_exchange)
            }
            Some(Conversation::Proved(caller)) => (String::new(), caller, true),
            None => {
                let why = "no sign-in is under way; begin with saslStart";
                return Err(error(errors::AUTHENTICATION_FAILED, why));
            }
        };
        match is_done {
            true => self.belong_to(caller),
            false => self.conversation = Some(Conversation::Proved(caller)),
        }
        Ok(step(message, is_done))
    }

    pub fn log_out(&mut self) -> Document {
        if self.service.operations.checks_rights() {
            self.belong_to(Caller::Stranger);
        }
        Document::new()
    }

    fn belong_to(&mut self, caller: Caller) {
        let service = &mut self.service;
        service.operations = service.operations.on_behalf_of(caller);
        service.cursors = service.cursors.of(service.operations.user_name());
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
