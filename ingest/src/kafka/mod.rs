//! The catalog's Kafka sources, run on this node.

mod events;
mod health;
mod intake;
mod lookout;
mod member;
mod progress;
mod queue;
mod sample;
mod settings;
mod topic;
mod topic_id;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use sonde_cluster::{Router, Source};
use sonde_model::Namespace;
use tokio::sync::watch;

use self::health::Trouble;
use self::member::{Member, Phase};
use self::progress::Progress;
pub use self::sample::Sample;
pub use self::settings::SourceSettings;
use self::topic::Unanswered;
use crate::Result;

/// How long a status or a stop waits for a broker.
const BROKER_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceState {
    /// It has not yet joined its consumer group.
    Starting,
    Running,
    /// For the broker, the topic or storage. It resumes by itself.
    Waiting,
}

impl SourceState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Waiting => "waiting",
        }
    }
}

#[derive(Clone, Debug)]
pub struct SourceStatus {
    pub name: String,
    pub collection: Namespace,
    pub brokers: String,
    pub topic: String,
    pub group: String,
    /// The `-X` settings, with secrets masked.
    pub properties: Vec<(String, String)>,
    pub state: SourceState,
    /// What it is waiting for.
    pub error: Option<String>,
    /// Messages not yet durable. `None` if the broker did not say.
    pub lag: Option<u64>,
    /// Readings.
    pub stored: u64,
    /// Dead letters.
    pub rejected: u64,
    /// Messages with nothing in them, such as tombstones.
    pub skipped: u64,
    pub device_from_key: u64,
    pub time_from_record: u64,
}

/// Keeps a consumer running for each source in the catalog.
#[derive(Clone)]
pub struct Sources {
    router: Router,
    /// By source id.
    members: Arc<Mutex<BTreeMap<u32, Arc<Member>>>>,
    is_closed: watch::Sender<bool>,
}

impl Sources {
    /// Call it inside the tokio runtime.
    pub fn start(router: Router) -> Self {
        let (is_closed, mut closing) = watch::channel(false);
        let mut catalog = router.watch_catalog();
        let sources = Self { router, members: Arc::default(), is_closed };
        let this = sources.clone();
        tokio::spawn(async move {
            loop {
                this.follow_catalog();
                tokio::select! {
                    Ok(()) = catalog.changed() => {}
                    _ = closing.changed() => return,
                }
            }
        });
        sources
    }

    /// Starts and stops members to match the catalog. Returns those that are stopping.
    fn follow_catalog(&self) -> Vec<Arc<Member>> {
        let mut members = self.members.lock();
        let catalog = self.router.catalog();
        let wanted = if *self.is_closed.borrow() { &[] } else { &catalog.sources[..] };
        for source in wanted {
            members
                .entry(source.id)
                .or_insert_with(|| Member::start(self.router.clone(), source.clone()));
        }
        let mut stopping = Vec::new();
        members.retain(|&id, member| {
            if wanted.iter().any(|source| source.id == id) {
                return true;
            }
            member.should_stop.store(true, Ordering::Relaxed);
            stopping.push(member.clone());
            member.phase.has_changed().is_ok()
        });
        stopping
    }

    /// Every source in the catalog. It asks the brokers for their latest offsets, waiting briefly.
    pub async fn status(&self) -> Vec<SourceStatus> {
        self.follow_catalog();
        let ask = |member: &Arc<Member>| {
            let (asked, consumer) = (member.clone(), member.consumer.lock().clone());
            let known = asked.topic_id(&self.router);
            let lag = move || {
                let (consumer, topic) = (consumer.upgrade()?, &asked.settings.topic);
                Some(topic::lag(&consumer, topic, known.as_deref(), BROKER_PATIENCE))
            };
            (member.clone(), tokio::task::spawn_blocking(lag))
        };
        let is_wanted = |member: &&Arc<Member>| !member.should_stop.load(Ordering::Relaxed);
        let questions: Vec<_> = self.members.lock().values().filter(is_wanted).map(ask).collect();
        let mut statuses = Vec::new();
        for (member, lag) in questions {
            let lag = lag.await.ok().flatten();
            // Counters are saved before offsets are committed, so reading them after the lag
            // makes them whole whenever it is 0.
            let catalog = self.router.catalog();
            let source = catalog.sources.iter().find(|source| source.id == member.source.id);
            statuses
                .extend(source.map(|source| describe(&catalog.cluster_id, source, &member, lag)));
        }
        statuses
    }

    /// Refuses a new source that would divide a topic's messages with an existing one.
    pub fn check_group(&self, settings: &SourceSettings) -> Result<()> {
        let Some(group) = settings.property("group.id") else { return Ok(()) };
        let catalog = self.router.catalog();
        for source in &catalog.sources {
            let theirs = SourceSettings::from_document(&source.settings);
            if theirs.shares_topic(settings)
                && member::group(&catalog.cluster_id, source, &theirs) == group
            {
                return Err(sonde_cluster::Error::Conflict(format!(
                    "source {:?} already reads {} in the group {group:?}, and each message would \
                     reach only one of the two; leave out -X group.id, or choose another",
                    source.name, theirs.topic
                ))
                .into());
            }
        }
        Ok(())
    }

    /// Removes a source from the catalog, and returns once it has stopped writing.
    pub async fn remove(&self, name: &str) -> Result<()> {
        self.router.remove_source(name).await?;
        self.await_stops().await;
        Ok(())
    }

    /// Finishes the writes in flight and stops. Call it before the node shuts down.
    pub async fn shutdown(&self) {
        self.is_closed.send_replace(true);
        self.await_stops().await;
    }

    async fn await_stops(&self) {
        let mut phases: Vec<_> = self.follow_catalog().iter().map(|m| m.phase.clone()).collect();
        for phase in &mut phases {
            // An error means that the thread has ended, which is as good.
            phase.wait_for(|phase| *phase == Phase::Leaving).await.ok();
        }
        // A last commit that is lost costs only a short replay.
        let ends = async {
            for phase in &mut phases {
                while phase.changed().await.is_ok() {}
            }
        };
        tokio::time::timeout(BROKER_PATIENCE, ends).await.ok();
    }
}

fn describe(
    cluster: &str,
    source: &Source,
    member: &Member,
    lag: Option<Result<u64, Unanswered>>,
) -> SourceStatus {
    let Member { settings, health, .. } = member;
    let (lag, error) = match lag {
        Some(Ok(lag)) => {
            health.clear(&[Trouble::Broker]);
            (Some(lag), health.trouble())
        }
        Some(Err(missing @ Unanswered::NoTopic(_))) => (None, Some(missing.to_string())),
        _ => (None, health.trouble()),
    };
    let state = match error {
        Some(_) => SourceState::Waiting,
        None if health.has_joined() => SourceState::Running,
        None => SourceState::Starting,
    };
    let counters = Progress::total(&source.progress);
    SourceStatus {
        name: source.name.clone(),
        collection: source.collection.clone(),
        brokers: settings.brokers.clone(),
        topic: settings.topic.clone(),
        group: member::group(cluster, source, settings),
        properties: settings.masked_properties(),
        state,
        error,
        lag,
        stored: counters.stored,
        rejected: counters.rejected,
        skipped: counters.skipped,
        device_from_key: counters.device_from_key,
        time_from_record: counters.time_from_record,
    }
}
