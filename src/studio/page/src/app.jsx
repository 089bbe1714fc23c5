// The frame around the views, and the page's start.

/** @import { Question } from "./model/types" */
/** @import { IconName } from "./views/parts.jsx" */
import { render } from "preact";
import { call, takeKey } from "./model/api.js";
import { newChat } from "./model/chats.js";
import { sentence } from "./model/format.js";
import { onUpdate, saveSettings, state, update } from "./model/state.js";
import { hurry, report, watch } from "./model/watch.js";
import { ChatView } from "./views/chat.jsx";
import { ConnectView } from "./views/connect.jsx";
import { ControlBar, Crash } from "./views/control.jsx";
import { LibraryView } from "./views/library.jsx";
import { Button, Dialog, Empty, Icon } from "./views/parts.jsx";
import { ServerView } from "./views/server.jsx";
import { Tuning } from "./views/tuning.jsx";

/** @type {{ id: string, name: string, icon: IconName, View: import("preact").FunctionComponent }[]} */
const VIEWS = [
  { id: "chat", name: "Chat", icon: "chat", View: ChatView },
  { id: "library", name: "Library", icon: "cube", View: LibraryView },
  { id: "server", name: "Server", icon: "chart", View: ServerView },
  { id: "connect", name: "Connect", icon: "code", View: ConnectView },
];

const ABSENCES = {
  locked: [
    "Studio is locked",
    "Open it from its icon, or at the address that “mach studio” prints, which has the key.",
  ],
  down: [
    "Studio is not running",
    "Start it again from its icon or with “mach studio”, and this page goes on.",
  ],
  quit: ["Studio has quit", "The server is stopped, and your chats are saved. You can close this window."],
};

/** @type {Question} */
const QUIT = {
  title: "Quit Mach Studio?",
  text: "This stops the server and any download. Closing only the window leaves them running.",
  verb: "Quit",
  act: () => call("quit").then(() => update({ link: "quit" })),
};

function Navigation() {
  const theme = state.settings.theme ?? "system";
  const next = /** @type {const} */ ({ system: "light", light: "dark", dark: null })[theme];
  return (
    <nav aria-label="Views">
      <img src="/icon.svg" alt="Mach Studio" title={`Mach Studio ${state.version}`} />
      {VIEWS.map(({ id, name, icon }, index) => (
        <a
          href={`#${id}`}
          aria-current={id === state.view && "page"}
          title={`${name} (Alt+Shift+${index + 1})`}
        >
          <Icon name={icon} />
          {name}
        </a>
      ))}
      <span class="spacer" />
      <Button icon={theme} label={`Theme: ${theme}`} onClick={() => saveSettings({ theme: next })} />
      <Button icon="power" label="Quit Studio" onClick={() => update({ question: QUIT })} />
    </nav>
  );
}

/** @param {Question} question */
function Confirmation({ title, text, verb, act }) {
  const close = () => update({ question: null });
  function confirm() {
    close();
    act();
  }
  return (
    <Dialog title={title} onClose={close} onSubmit={confirm}>
      <p>{text}</p>
      <footer class="row">
        <Button onClick={close}>Cancel</Button>
        <Button type="submit" kind="danger">
          {verb}
        </Button>
      </footer>
    </Dialog>
  );
}

function App() {
  const { link, models, question, notice, tuning } = state;
  if (link === "opening") return null;
  if (link !== "up")
    return (
      <Empty icon="power" title={ABSENCES[link][0]}>
        <p>{ABSENCES[link][1]}</p>
      </Empty>
    );
  if (models && !VIEWS.some(({ id }) => id === state.view)) state.view = models.length ? "chat" : "library";
  const View = VIEWS.find(({ id }) => id === state.view)?.View;
  const facts = models?.find(({ id }) => id === tuning)?.facts;
  return (
    <>
      <Navigation />
      <main>
        <ControlBar />
        {state.server.state === "crashed" && <Crash />}
        <div class="view" key={state.view}>
          {View && <View />}
        </div>
      </main>
      {facts && <Tuning id={tuning} facts={facts} />}
      {question && <Confirmation {...question} />}
      {notice && (
        <div class="notice row" role="alert">
          <Icon name="alert" />
          <p class="spacer">{sentence(notice)}</p>
          <Button icon="close" label="Dismiss" onClick={() => update({ notice: "" })} />
        </div>
      )}
    </>
  );
}

function route() {
  takeKey();
  update({ view: location.hash.slice(1), notice: "" });
  if (state.link !== "up") hurry();
}

// Alt with a digit alone switches the browser's tabs.
addEventListener("keydown", (event) => {
  if (!event.altKey || !event.shiftKey || event.ctrlKey || event.metaKey) return;
  const view = VIEWS.find((_, index) => event.code === `Digit${index + 1}`);
  if (!view && event.code !== "KeyN") return;
  event.preventDefault();
  if (!view) newChat();
  location.hash = view?.id ?? "chat";
});
addEventListener("hashchange", route);
addEventListener("unhandledrejection", (event) => {
  event.preventDefault(); // every action's failure ends here
  report(event.reason);
});
onUpdate(() => {
  document.documentElement.style.colorScheme = state.settings.theme ?? "";
  render(<App />, /** @type {HTMLElement} */ (document.getElementById("app")));
});
route();
watch();
