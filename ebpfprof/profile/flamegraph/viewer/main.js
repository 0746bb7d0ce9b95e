// Opens the page.

const ROOM_FOR_TABLE = 1300; // pixels

byId("notice").textContent = "";
const viewer = new Viewer(await loadProfile());
byId("notes").textContent = viewer.profile.notes.join(" ");
byId("notes").hidden = !viewer.profile.notes.length;
viewer.table.panel.hidden = innerWidth < ROOM_FOR_TABLE || !viewer.profile.owners.length;
byId("show-table").setAttribute("aria-pressed", !viewer.table.panel.hidden);
for (const bind of [bindButtons, bindTheme, bindPointer, bindKeys]) bind(viewer);
viewer.rebuild();
byId("graph").focus();
document.body.dataset.ready = "";
