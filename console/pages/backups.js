// The backups that the cluster takes by itself.

import { Failure, repeat, report } from "../api.js";
import { box, card, empty, figure, heading, notice, outlet, table } from "../dom.js";
import { SECOND, age, bytes, count, duration } from "../format.js";
import { time } from "../zone.js";

/** @param {Visit} visit */
export function backups({ root, signal }) {
  root.append(
    heading("Backups", "Those of the schedule. `sonde backups STORE` lists any other store's."),
  );
  const page = outlet(root);

  async function refresh() {
    /** @type {Status} */
    const { backups: schedule } = await report("status", signal);
    if (!schedule) {
      return page.show(
        box(
          "card",
          empty("No backups are scheduled.", "sonde backup /var/backups/sonde --every 1d"),
        ),
      );
    }
    /** @type {Backup[] | Failure} */
    const taken = await report("backups", signal).catch(Failure.of);
    page.show(
      box("stack", schedule.error && notice(`The last backup failed: ${schedule.error}`)),
      card("Schedule", schedule.store, figures(schedule)),
      card(
        "The newest backups",
        null,
        taken instanceof Failure ? empty(taken.message) : list(taken),
      ),
    );
  }

  repeat(5000, signal, refresh, page.fail);
}

/** @param {BackupSchedule} schedule */
function figures({ every, keepNewest, lastGood, ageSeconds }) {
  const last = lastGood
    ? [`${age((ageSeconds ?? 0) * SECOND)} ago`, time(Date.parse(lastGood))]
    : ["None yet"];
  return box(
    "figures",
    figure("Last good backup", last[0], last[1]),
    figure("Taken every", duration(every)),
    figure("Kept", keepNewest ? `The newest ${count(keepNewest)}` : "All"),
  );
}

/** @param {Backup[]} all */
function list(all) {
  if (all.length === 0) return empty("The store has no backups.");
  return table(all, [
    ["Taken", (it) => time(Date.parse(it.time)), "strong"],
    ["Id", (it) => it.id, "code"],
    ["Size", (it) => bytes(it.bytes), "number"],
    ["Added to the store", (it) => bytes(it.addedBytes), "number"],
  ]);
}
