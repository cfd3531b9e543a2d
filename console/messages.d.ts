// What the console reads of the messages in proto/sonde/v1, as src/http/reports.rs sends them.

interface Tally {
  readings: number;
  documents: number;
  bytes: number;
  overwrites: number;
}

interface Collection {
  name: string;
  chunks: number;
  warning: string | null;
  options: {
    plain: boolean;
    deviceFields: string[];
    timeField: string;
    shardKeyJson: string;
    keepRawMillis: number;
    keepSummariesMillis: number;
  };
}

interface CollectionStatus {
  collection: Collection;
  tally: Tally;
  uncounted: string | null;
}

interface Field {
  /** The names that lead to it, which may hold dots. */
  path: string[];
  hasNumbers: boolean;
  /** Whether it may hold anything but finite numbers and nulls. */
  hasOthers: boolean;
}

interface NodeStatus {
  id: number;
  address: string;
  up: boolean;
  leaving: boolean;
  zone: string | null;
  replicas: number;
  primaries: number;
  version: string | null;
}

interface ReplicaSet {
  term: number;
  primary: string | null;
  replicas: { address: string; role: string; lag: number | null; error: string | null }[];
}

interface ShardStatus {
  id: number;
  zone: string | null;
  replicaSet: ReplicaSet;
  chunks: number;
  tally: Tally;
  writes: number;
  draining: boolean;
  uncounted: string | null;
}

interface SourceStatus {
  name: string;
  collection: string;
  topic: string;
  state: string;
  error: string | null;
  lag: number | null;
  stored: number;
  rejected: number;
  missed: number;
}

interface Status {
  clusterId: string;
  replicas: number;
  nodes: NodeStatus[];
  catalog: ReplicaSet;
  shards: ShardStatus[];
  collections: CollectionStatus[];
  sources: SourceStatus[];
  warnings: string[];
  backups: BackupSchedule | null;
}

interface KeyRange {
  minJson: string;
  maxJson: string;
}

interface Chunk {
  range: KeyRange;
  shard: number;
  zone: string | null;
  readings: number;
  documents: number;
  bytes: number;
  writes: number;
}

interface Move {
  collection: string;
  range: KeyRange;
  from: number;
  to: number;
  reason: string;
  endedMillis: number | null;
  bytes: number;
  failure: string | null;
}

interface Balancer {
  on: boolean;
  chunkSize: number;
  underWay: Move[];
  recent: Move[];
  drains: { shard: number; chunks: number; waitingFor: string | null }[];
}

interface JobStatus {
  name: string;
  from: string;
  into: string;
  windowMillis: number;
  windowMonths: number | null;
  refreshMillis: number;
  pendingWindows: number;
  staleMillis: number;
  windowsRun: number;
  lastError: string | null;
  node: string;
}

interface AlertStatus {
  name: string;
  from: string;
  whenJson: string | null;
  forMillis: number | null;
  silentMillis: number | null;
  webhook: string | null;
  firing: number;
  current: boolean;
  lastError: string | null;
  webhookError: string | null;
}

interface BackupSchedule {
  store: string;
  every: number;
  keepNewest: number | null;
  lastGood: string | null;
  ageSeconds: number | null;
  error: string | null;
}

interface Backup {
  id: string;
  time: string;
  bytes: number;
  addedBytes: number;
}

interface ImportReport {
  stored: number;
  rejected: number;
  rejections: { line: number; reason: string }[];
  notes: string[];
}

interface ImportPreview extends ImportReport {
  options: Collection["options"];
  firstRows: Row[];
}

/** A row of `POST /v1/query`. */
type Row = Record<string, any>;

/** What a page is given. The signal ends its work when the user leaves. */
interface Visit {
  root: HTMLElement;
  parameters: URLSearchParams;
  signal: AbortSignal;
}
