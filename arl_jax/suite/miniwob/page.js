// Runs in each page before its own scripts. It notes what listens for clicks, and gives
// the page timers that move only with the agent's turns, whatever the policy's speed.
if (window !== top) {
  const listen = EventTarget.prototype.addEventListener;
  for (const type of ['click', 'submit']) addEventListener(type, event => {
    if (type === 'submit' || event.target.closest('a[href]')) event.preventDefault();
  });
  EventTarget.prototype.addEventListener = function (type, ...rest) {
    if (type === 'click' && this) this.hearsClicks = true;
    return listen.call(this, type, ...rest);
  };
  window.alert = console.log = () => {};

  const timers = new Map();
  let now = 0, count = 0;
  const schedule = repeat => (call, delay, ...values) => {
    delay = Math.max(delay || 0, 4);
    timers.set(++count, {at: now + delay, delay, repeat, run: () => call(...values)});
    return count;
  };
  window.setTimeout = schedule(false);
  window.setInterval = schedule(true);
  window.clearTimeout = window.clearInterval = id => { timers.delete(id); };
  window.passTime = milliseconds => {
    const end = now + milliseconds;
    while (timers.size) {
      const [id, timer] = [...timers].reduce((a, b) => b[1].at < a[1].at ? b : a);
      if (timer.at > end) break;
      now = timer.at;
      if (timer.repeat) timer.at += timer.delay; else timers.delete(id);
      try { timer.run(); } catch (error) { reportError(error); }
    }
    now = end;
  };
}
